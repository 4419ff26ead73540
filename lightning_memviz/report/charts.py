"""This module builds the charts' options with pyecharts. The page's script adds the batch's data and the theme.

No text of the user's passes through pyecharts, whose own rendering would let a name run as code.
"""

import functools
import json
from typing import Any

from pyecharts import options as opts
from pyecharts.charts import Bar, Line, Sunburst, TreeMap
from pyecharts.charts.base import default

from lightning_memviz.report.legend import LEGEND

_NO_LABEL = opts.LabelOpts(is_show=False)


@functools.cache
def report_charts() -> dict[str, Any]:
    charts = {
        "sunburst": _sunburst(),
        "treemap": _treemap(),
        "timeline": _timeline(),
        "ranks": _ranks(),
        "history": _history(),
        "growth": _growth(),
    }
    return {name: _options(chart) for name, chart in charts.items()}


def comparison_charts() -> dict[str, Any]:
    peaks = _stacked_bars().reversal_axis()
    changes = Bar().add_xaxis([]).add_yaxis("change", [], bar_max_width=18).reversal_axis()
    return {
        "peaks": _options(_with_axes(peaks, "value", "category")),
        "changes": _options(_with_axes(changes, "value", "category")),
    }


def _sunburst() -> Sunburst:
    chart = Sunburst().add(
        "", [], radius=["18%", "98%"], node_click=False, label_opts=opts.LabelOpts(position="inside")
    )
    return _with_tooltip(chart, "item")


def _treemap() -> TreeMap:
    chart = TreeMap().add(
        "",
        [],
        pos_left="0",
        pos_right="0",
        pos_top="0",
        pos_bottom="0",
        width="100%",
        height="100%",
        roam=False,
        node_click=False,
        visible_min=0,
        breadcrumb_opts=opts.TreeMapBreadcrumbOpts(is_show=False),
        label_opts=opts.LabelOpts(position="insideTopLeft"),
    )
    return _with_tooltip(chart, "item")


def _timeline() -> Line:
    chart = Line().add_xaxis([])
    # The script gives each series the running total, and each is drawn over the next. ECharts' own stacking leaves
    # slivers between areas with this many steps.
    for index, entry in enumerate(LEGEND):
        chart.add_yaxis(
            entry.name,
            [],
            z=2 + len(LEGEND) - index,
            is_symbol_show=False,
            label_opts=_NO_LABEL,
            linestyle_opts=opts.LineStyleOpts(width=0),
            areastyle_opts=opts.AreaStyleOpts(opacity=1, color=entry.colour),
            itemstyle_opts=opts.ItemStyleOpts(color=entry.colour),
        )
    dashed = opts.LineStyleOpts(width=1.5, type_="dashed")
    chart.add_yaxis("reserved", [], is_symbol_show=False, label_opts=_NO_LABEL, linestyle_opts=dashed)
    return _with_axes(chart, "value", "value", zoom=True)


def _ranks() -> Bar:
    return _with_axes(_stacked_bars(), "category", "value")


def _history() -> Line:
    chart = Line().add_xaxis([])
    for name, dashes in (("allocated", "solid"), ("reserved", "dashed"), ("device total", "dotted"), ("host", "solid")):
        chart.add_yaxis(name, [], label_opts=_NO_LABEL, linestyle_opts=opts.LineStyleOpts(width=2, type_=dashes))
    return _with_axes(chart, "value", "value")


def _growth() -> Line:
    chart = Line().add_xaxis([]).add_yaxis("", [], label_opts=_NO_LABEL, linestyle_opts=opts.LineStyleOpts(width=2.5))
    return _with_axes(chart, "value", "value")


def _stacked_bars() -> Bar:
    chart = Bar().add_xaxis([])
    for entry in LEGEND:
        style = opts.ItemStyleOpts(color=entry.colour)
        chart.add_yaxis(entry.name, [], stack="held", label_opts=_NO_LABEL, itemstyle_opts=style, bar_max_width=56)
    return chart


def _with_axes(chart: Any, x: str, y: str, *, zoom: bool = False) -> Any:
    def axis(kind: str, lines: bool) -> Any:
        return opts.AxisOpts(type_=kind, splitline_opts=opts.SplitLineOpts(is_show=lines))

    sliders = None
    if zoom:
        kinds = ("slider", "inside")
        sliders = [opts.DataZoomOpts(type_=kind, range_start=0, range_end=100, filter_mode="none") for kind in kinds]
    return _with_tooltip(
        chart,
        "axis",
        xaxis_opts=axis(x, y == "category"),
        yaxis_opts=axis(y, y == "value"),
        datazoom_opts=sliders,
    )


def _with_tooltip(chart: Any, trigger: str, **more: Any) -> Any:
    tooltip = opts.TooltipOpts(trigger=trigger, is_confine=True)
    return chart.set_global_opts(legend_opts=opts.LegendOpts(is_show=False), tooltip_opts=tooltip, **more)


def _options(chart: Any) -> Any:
    as_json = json.dumps(chart.get_options(), default=default)
    return {**json.loads(as_json), "animation": False}
