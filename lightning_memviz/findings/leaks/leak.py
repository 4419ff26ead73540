"""A holder that keeps growing. Leaks are told from lists that fill and empty only by what the scans have seen."""

from collections.abc import Iterator
from typing import NamedTuple

from lightning_memviz.findings.leaks.holders import Holding
from lightning_memviz.findings.leaks.scans import Scans, Trend, batches_got_longer, rising_trend
from lightning_memviz.model.run import Growth
from lightning_memviz.model.units import MIB, format_size

MIN_BYTES = MIB
MIN_BATCHES = 72
MIN_EPOCHS = 3
MAX_LEAKS = 5


class Leak(NamedTuple):
    path: str
    held: Holding
    rate: int | None  # None for a graph whose nodes take the memory
    message: str
    growth: Growth


def find(scans: Scans, awaited: set[str]) -> list[Leak]:
    """As of the last scan, so a leak that was emptied or has levelled off is no longer found.

    Args:
        awaited: The stages whose epoch will end soon. That will show whether a list is emptied there.
    """
    leaks = sorted(_leaks(scans, awaited), key=lambda leak: -(leak.rate or 0))
    # Name the key that grows, not also the dict around it.
    return [leak for leak in leaks if not any(each.path.startswith(f"{leak.path}[") for each in leaks)][:MAX_LEAKS]


def has_suspect(scans: Scans) -> bool:
    """Whether something that has never been emptied rose between the last two scans."""
    if len(scans.all) < 2:
        return False
    before, now = scans.all[-2:]
    return any(
        held.size >= MIN_BYTES + before.holding(path).size or held.nodes >= MIN_BATCHES + before.holding(path).nodes
        for path, held in now.holdings.by_path.items()
        if not held.is_managed and path not in scans.emptied
    )


def cure(held: Holding) -> str | None:
    if held.graph * 2 > held.size:
        return (
            f"{format_size(held.graph)} of that is autograd graphs that its tensors keep alive: "
            "call .detach() on them before storing."
        )
    if held.unviewed * 2 > held.size:
        return (
            f"Its tensors are views of larger ones, which they keep alive: call .clone() on them before storing. "
            f"That would save {format_size(held.unviewed)}."
        )
    return None


def _leaks(scans: Scans, awaited: set[str]) -> Iterator[Leak]:
    latest = scans.all[-1].holdings if scans.all else None
    for path in (*latest.by_path, *(each for each in latest.unknown if each not in latest.by_path)) if latest else ():
        if not (series := scans.of(path)):
            continue
        held = series[-1].holding(path)
        if held.size < MIN_BYTES and held.nodes < MIN_BATCHES:
            continue
        in_bytes = rising_trend(series, [scan.holding(path).size for scan in series])
        in_bytes = in_bytes if in_bytes and in_bytes.growth >= MIN_BYTES else None
        trend = in_bytes or rising_trend(series, [scan.holding(path).nodes for scan in series])
        is_excused = held.is_managed or path in scans.emptied
        if (
            not trend
            or not trend.rate
            or not _has_lasted(trend, is_excused, awaited)
            or _follows_the_batch(path, trend)
        ):
            continue
        if in_bytes:
            advice = cure(held) or "Clear it each epoch (for a metric, call reset()), or keep only what you need."
            message = (
                f"{path} grows by {format_size(trend.rate)} a batch in stage {trend.stage}, "
                f"and holds {_size_of(held)}. {advice}"
            )
        else:
            message = (
                f"The autograd graph that {path} keeps gets longer with every batch in stage {trend.stage}. "
                "It keeps each step's nodes alive on the host, even after backward has freed their tensors: "
                "call .detach() or .item() on what you add to it."
            )
        yield Leak(path, held, trend.rate if in_bytes else None, message, scans.growth_of(path))


def _size_of(held: Holding) -> str:
    if not held.extrapolated:
        return format_size(held.size)
    return (
        f"at least {format_size(held.size - held.extrapolated)}. The scan ran out of time, so the growth is estimated "
        f"from its length, which suggests {format_size(held.size)} in all"
    )


def _has_lasted(trend: Trend, is_excused: bool, awaited: set[str]) -> bool:
    if trend.epochs >= MIN_EPOCHS:
        return True
    now = trend.scans[-1].batches[trend.stage]
    outlived_an_epoch = any(trend.stage in scan.ends and scan.batches[trend.stage] < now for scan in trend.scans[1:])
    return not is_excused and trend.batches >= MIN_BATCHES and (outlived_an_epoch or trend.stage not in awaited)


def _follows_the_batch(path: str, trend: Trend) -> bool:
    """The same number of tensors, while the batches got longer: it keeps only the latest."""
    first, last = trend.scans[1], trend.scans[-1]
    has_more_tensors = last.holding(path).tensors > first.holding(path).tensors
    return not has_more_tensors and batches_got_longer(trend.scans[1:])
