"""This adapter gives TensorBoard the top rows as text, and the page for the tab in ``tensorboard_tab``."""

import gzip
import html
import sys
from typing import Any

import pandas as pd

from lightning_memviz.loggers import TENSORBOARD_PLUGIN, TENSORBOARD_TAG
from lightning_memviz.loggers.delivery import Delivery
from lightning_memviz.model.units import printable

TEXT_ROWS = 50
# These are values of enums in TensorBoard's messages.
_DT_STRING = 7
_BLOB_SEQUENCE = 3


def deliver(logger: Any, delivery: Delivery) -> None:
    writer = logger.experiment
    for name, table in delivery.outputs.abridged(TEXT_ROWS).items():
        if name != "timeline":
            writer.add_text(f"memory/{name}", _as_html(table), delivery.step)

    # The writer takes only its own package's messages, and that may be tensorboardX.
    file_writer = writer._get_file_writer()
    package = "tensorboard.compat.proto"
    if "tensorboardX" in type(file_writer).__module__:
        package = "tensorboardX.proto"
    summary = sys.modules[f"{package}.summary_pb2"].Summary()
    value = summary.value.add(tag=TENSORBOARD_TAG)
    value.metadata.plugin_data.plugin_name = TENSORBOARD_PLUGIN
    value.metadata.data_class = _BLOB_SEQUENCE
    value.tensor.dtype = _DT_STRING
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(gzip.compress(delivery.outputs.files["report.html"], compresslevel=3))
    file_writer.add_summary(summary, delivery.step)
    writer.flush()


def _as_html(table: pd.DataFrame) -> str:
    """Returns the table as HTML on one line, which Markdown passes through untouched."""
    body = "".join(_row(cells, "td") for cells in table.itertuples(index=False))
    return f"<table><thead>{_row(table.columns, 'th')}</thead><tbody>{body}</tbody></table>"


def _row(cells: Any, tag: str) -> str:
    content = "".join(f"<{tag}>{_cell_text(cell)}</{tag}>" for cell in cells)
    return f"<tr>{content}</tr>"


def _cell_text(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    one_line = str(cell).replace("\n", " ")
    return html.escape(printable(one_line))
