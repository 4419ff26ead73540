"""What a DataLoader's iterator knows of its loader."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_memviz import patching

NEXT_BATCH = patching.Target("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", "plan the largest batches")
_MAX_WRAPPERS = 8  # a data set may wrap itself


class Source(NamedTuple):
    dataset: Any
    sampler: Any  # it gives the index, or the list of indexes, of each batch
    is_batched: bool
    collate: Callable[[Any], Any]
    workers: int
    start_worker: Callable[[int], None] | None
    by_values: bool = False  # the script may trim a batch by its lengths or its mask

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def may_be_used_up(self) -> bool:
        return self.is_stream or isinstance(self.sampler, Iterator)

    def settings(self) -> list[Any]:
        """The numbers and switches of the data set, and of those that it wraps. A sampler's epoch is not among them."""
        owners = [self.collate, self.dataset]
        for each in owners:  # grows as we go
            owners += [inner for inner in getattr(each, "__dict__", {}).values() if isinstance(inner, Dataset)][:1]
            if len(owners) > _MAX_WRAPPERS:
                break
        items = (item for each in owners for item in getattr(each, "__dict__", {}).items())
        return [item for item in items if type(item[1]) in (int, float, bool) and "epoch" not in item[0]]

    def loader(self, workers: int, indexes: Iterable[Any] | None = None) -> "DataLoader[Any]":
        """Another one of the same data."""
        order: dict[str, Any]
        if self.is_stream:
            order = {"batch_size": self.sampler.batch_size if self.is_batched else None}
        else:
            order = {"batch_sampler": indexes} if self.is_batched else {"sampler": indexes, "batch_size": None}
        options: dict[str, Any] = {"collate_fn": self.collate, "worker_init_fn": self.start_worker}
        return DataLoader(self.dataset, num_workers=workers, **order, **options)


def intercept_reads(handler: Callable[[Source, int, Callable[[], Any]], Any]) -> None:
    """The handler gets the number of batches so far in this pass, and a function that reads the next."""

    def next_batch(take_next: patching.Function, self: Any) -> Any:
        start = getattr(self, "_worker_init_fn", None)
        source = Source(
            self._dataset, self._index_sampler, self._auto_collation, self._collate_fn, self._num_workers, start
        )
        return handler(source, self._num_yielded, partial(take_next, self))

    patching.wrap(NEXT_BATCH, next_batch)


def leaves_of(batch: Any) -> list[Any]:
    return tree_leaves(batch)
