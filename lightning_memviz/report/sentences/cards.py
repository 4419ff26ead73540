"""The table of `plan --gpu A,B`."""

from collections.abc import Sequence

from lightning_memviz.model.plan import CardRow, Fit
from lightning_memviz.model.units import format_size, printable
from lightning_memviz.report.sentences import fix

_VERDICTS = {"fits": "fits", "tight": "tight", "does_not_fit": "does not fit"}


def table(rows: Sequence[CardRow], *, is_sharded: bool) -> list[str]:
    columns = [
        _left("card", [row.gpu for row in rows]),
        _right("memory", [format_size(row.capacity_bytes) for row in rows]),
        _left("verdict", [_verdict(row.as_launched) for row in rows]),
        _right("room left", [_room(row.as_launched) for row in rows]),
    ]
    if is_sharded:
        columns.append(_left("fewest GPUs that fit", list(map(_fewest, rows))))
    columns.append(["", *map(_remark, rows)])
    return [printable("  ".join(cells).rstrip()) for cells in zip(*columns, strict=True)]


def _left(title: str, cells: list[str]) -> list[str]:
    width = max(map(len, [title, *cells]))
    return [cell.ljust(width) for cell in (title, *cells)]


def _right(title: str, cells: list[str]) -> list[str]:
    width = max(map(len, [title, *cells]))
    return [cell.rjust(width) for cell in (title, *cells)]


def _verdict(fit: Fit | None) -> str:
    if not fit:
        return "no plan"
    return _VERDICTS[fit.verdict]


def _room(fit: Fit | None) -> str:
    if not fit:
        return ""
    if fit.spare_bytes < 0:
        return f"-{format_size(-fit.spare_bytes)}"
    return format_size(fit.spare_bytes)


def _fewest(row: CardRow) -> str:
    if row.fewest:
        return f"{row.fewest.world_size:,}, with {_room(row.fewest)} left"
    if row.as_launched:
        return "none was found"
    return ""


def _remark(row: CardRow) -> str:
    if row.failure:
        return row.failure
    remarks = []
    if row.fix and row.fix.fits:
        remarks.append(f"Fits with: {'; '.join(map(fix.title, row.fix.changes))}.")
    elif row.fix:
        remarks.append("No fix was found.")
    if row.lacks_kernels:
        remarks.append("The installed torch has no kernels for it.")
    return " ".join(remarks)
