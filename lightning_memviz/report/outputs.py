"""This module makes all the output files from a job's captures."""

import re
from functools import cached_property

import pandas as pd

from lightning_memviz.analysis import tables
from lightning_memviz.analysis.selection import within_rows
from lightning_memviz.model.job import Job, TracedBatch
from lightning_memviz.model.units import printable
from lightning_memviz.report import text
from lightning_memviz.report.page import report_page
from lightning_memviz.report.sentences import messages
from lightning_memviz.store.files import FsPath
from lightning_memviz.store.folder import LOG, REPORT

MAX_CSV_BLOCKS = 1_000_000  # all of a large job's rows would be gigabytes, written while its ranks wait
_SIZES = {"batches": "peak_bytes", "layers": "at_peak_bytes", "allocations": "bytes"}
_FORMULA_STARTS = ("=", "+", "-", "@")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # with those that reorder text


class Outputs:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.findings = messages(job)
        self._in_csv = within_rows(job, MAX_CSV_BLOCKS)

    @cached_property
    def page(self) -> str:
        return report_page(self.job, self.findings)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            "batches": tables.batches_table(self.job),
            "layers": tables.layers_table(self._in_csv),
            "allocations": tables.allocations_table(self._in_csv),
            "timeline": tables.timeline_table(self.job, self._in_csv),
            "history": tables.history_table(self.job),
            "findings": tables.findings_table(each.as_row() for each in self.findings),
        }

    @cached_property
    def files(self) -> dict[str, bytes]:
        log = text.log(self.job, self.findings)
        if len(self._in_csv) < len(self.job.batches):
            log += (
                f"\nlayers.csv, allocations.csv and timeline.csv hold {len(self._in_csv):,} of the "
                f"{len(self.job.batches):,} traced batches, the worst ranks' first. "
                "lightning_memviz.load() gives them all.\n"
            )
        files = {REPORT: self.page, LOG: log}
        for name, table in self.tables.items():
            if self.job.plan:  # each file says so, since it may be passed on by itself
                table = table.assign(plan=True)
            files[f"{name}.csv"] = as_plain_text(table).to_csv(index=False, lineterminator="\r\n")
        return {name: text.as_bytes(content) for name, content in files.items()}

    def abridged(self, rows: int) -> dict[str, pd.DataFrame]:
        """Returns the tables that are not empty, cut to that length with the worst batch and largest rows first."""
        worst = self.job.worst
        cut = {}
        for name, table in self.tables.items():
            if not len(table):
                continue
            if len(table) > rows and worst and "trace" in table:
                table = _worst_first(table, worst, _SIZES.get(name))
            if name == "history":
                cut[name] = table.tail(rows)
            else:
                cut[name] = table.head(rows)
        return cut

    def write(self, folder: FsPath) -> None:
        for name, data in self.files.items():
            (folder / name).write(data)


def _worst_first(table: pd.DataFrame, worst: TracedBatch, size_column: str | None) -> pd.DataFrame:
    is_of_another_batch = (table["rank"] != worst.rank) | (table["trace"] != worst.trace.index)
    keys = pd.DataFrame({"other": is_of_another_batch})
    keys["host"] = table["device"] != worst.table.device
    if size_column:
        keys["size"] = -table[size_column]
    order = keys.sort_values(list(keys.columns), kind="stable").index
    return table.loc[order]


def as_plain_text(table: pd.DataFrame) -> pd.DataFrame:
    """Makes a table's texts harmless for a CSV file, which is opened in a spreadsheet or shown in a terminal."""
    changed = {}
    for name, dtype in table.dtypes.items():
        if pd.api.types.is_numeric_dtype(dtype):
            continue
        if replacements := _replacements(table[name].unique().tolist(), has_lines=name == "message"):
            changed[str(name)] = table[name].astype(object).replace(replacements)
    if not changed:
        return table
    return table.assign(**changed)


def _replacements(values: list[object], *, has_lines: bool) -> dict[str, str]:
    """Returns the harmless form of each text that is not harmless already."""
    replacements = {}
    for word in values:
        if isinstance(word, str):
            harmless = _harmless(word, has_lines)
            if harmless != word:
                replacements[word] = harmless
    return replacements


def _harmless(word: str, has_lines: bool) -> str:
    """Spells out control characters, and keeps a spreadsheet from running the word."""

    def spelled_out(found: re.Match[str]) -> str:
        if has_lines and found[0] == "\n":
            return found[0]
        return printable(found[0])

    word = _CONTROL.sub(spelled_out, word)
    if word.startswith(_FORMULA_STARTS):
        return f"'{word}"  # a spreadsheet would run `=cmd()`, and the apostrophe keeps that as text
    return word
