"""TensorBoard: the top rows as text, and the page for the tab in ``tensorboard_tab``."""

import gzip
import html
import sys
from typing import Any

import pandas as pd

from lightning_memviz.loggers import TENSORBOARD_PLUGIN, TENSORBOARD_TAG
from lightning_memviz.loggers.delivery import Delivery
from lightning_memviz.model.units import printable

TEXT_ROWS = 50
_DT_STRING, _BLOB_SEQUENCE = 7, 3


def deliver(logger: Any, delivery: Delivery) -> None:
    writer = logger.experiment
    for name, table in delivery.outputs.abridged(TEXT_ROWS).items():
        if name != "timeline":
            writer.add_text(f"memory/{name}", _as_html(table), delivery.step)

    # The writer takes only its own package's messages, and that may be tensorboardX.
    file_writer = writer._get_file_writer()
    package = "tensorboardX.proto" if "tensorboardX" in type(file_writer).__module__ else "tensorboard.compat.proto"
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
    """On one line, which Markdown passes through untouched."""

    def row(cells: Any, tag: str) -> str:
        texts = ("" if pd.isna(cell) else html.escape(printable(str(cell).replace("\n", " "))) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    body = "".join(row(cells, "td") for cells in table.itertuples(index=False))
    return f"<table><thead>{row(table.columns, 'th')}</thead><tbody>{body}</tbody></table>"
