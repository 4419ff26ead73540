"""Puts off the work on large floating-point tensors on the CPU until something reads them.

Weights are filled, cast and sent to the device, so nothing ever does. Data is read, and then has its true values.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_memviz.model.units import MIB
from lightning_memviz.plan.worker.host import pages
from lightning_memviz.plan.worker.host.recipes import Input, Recipe, Step, View
from lightning_memviz.plan.worker.torch_private.dispatcher import Call, storage_id

REAL_BYTES = 256 * MIB  # are filled as usual first, so that a small job has nothing deferred
_LARGE = MIB // 4  # a smaller tensor is not worth a recipe
_MAX_DEPTH = 100  # of a recipe, which Python computes by recursion
_FILLS = frozenset({"zero_", "fill_", "normal_", "uniform_"})


class Deferral:
    """Args:
    on_growth: Is called after more bytes have been deferred.
    """

    def __init__(self, on_growth: Callable[[], None]) -> None:
        self._on_growth = on_growth
        self._recipes: dict[int, Recipe] = {}  # by the id of each storage
        self._watchers: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._filled_bytes = 0
        self._checkpoints = pages.MappedFiles(REAL_BYTES)
        self._lock = threading.RLock()  # transformers loads its weights in several threads
        self._is_computing = False

    @property
    def deferred_bytes(self) -> int:
        return sum(recipe.size for recipe in list(self._recipes.values()))

    def has(self, tensor: Tensor) -> bool:
        return bool(self._recipes) and _is_plain(tensor) and storage_id(tensor) in self._recipes

    def compute(self, tensor: Tensor) -> None:
        """Gives the tensor's whole storage its true values."""
        if not self.has(tensor):
            return
        with self._lock, torch.inference_mode():
            recipe, storage = self._recipes.get(storage_id(tensor)), tensor.untyped_storage()
            self._is_computing = True
            try:
                if recipe and recipe.size == storage.nbytes():
                    recipe.fill(storage, {})
            finally:
                self._is_computing = False
            self._recipes.pop(storage_id(tensor), None)

    def run(self, call: Call) -> Any:
        """Gets each operator on the CPU."""
        name = call.operator.name
        is_of_no_concern = not self._recipes and name not in _FILLS and name not in ("copy_", "cat")
        if is_of_no_concern or name.startswith("_foreach"):  # those call an operator for each tensor
            return call.run_kernel()
        with self._lock:
            if not self._is_computing:
                result = self._deferred_result(call)
                if result is not None:
                    return result
                for tensor in _tensors_in([call.args, list(call.kwargs.values())]):
                    self.compute(tensor)
        return call.run_kernel()

    def _deferred_result(self, call: Call) -> Tensor | None:
        tensors = list(_tensors_in(call.args))
        if not tensors or not all(map(_is_plain, tensors)) or torch.utils.data.get_worker_info():
            return None
        if any(self._recipes[storage_id(each)].depth > _MAX_DEPTH for each in tensors if self.has(each)):
            return None
        if call.operator.written == (0,) and isinstance(call.args[0], Tensor):
            return self._in_place(call, tensors[0], tensors[1:])
        if not call.operator.written and (call.operator.is_pointwise or call.operator.name == "cat"):
            return self._out_of_place(call, tensors)
        return None

    def _in_place(self, call: Call, target: Tensor, sources: list[Tensor]) -> Tensor | None:
        name = call.operator.name
        has_costly_source = any(map(self._costs_to_read, sources))
        is_overwritten = (name in _FILLS or (name == "copy_" and has_costly_source)) and _is_a_whole_storage(target)
        if is_overwritten and (self.has(target) or self._may_defer(target, sources)):
            recipe = Recipe(target.nbytes)
        elif self.has(target):
            recipe = self._recipes[storage_id(target)]
            if not recipe.steps and sources and not has_costly_source:  # data is being put into zeros
                return None
        else:
            return None
        is_zero = name == "zero_" or (name == "fill_" and not sources and call.args[1] == 0)
        if not (is_overwritten and is_zero):
            recipe = self._with_step(recipe, call, target, is_in_place=True)
        self._keep(target, recipe)
        return target

    def _out_of_place(self, call: Call, sources: list[Tensor]) -> Tensor | None:
        large = [each for each in sources if each.nbytes >= _LARGE]
        if not any(map(self._costs_to_read, large)):
            return None
        try:
            outline = call.operator.function(*_mapped(call.args, _on_meta), **call.kwargs)
        except (RuntimeError, NotImplementedError):  # its result needs values, or the real call will fail too
            return None
        if not isinstance(outline, Tensor) or not outline.is_floating_point() or outline.nbytes < _LARGE:
            return None
        result = torch.empty_like(outline, device="cpu")
        self._keep(result, self._with_step(Recipe(result.nbytes), call, result, is_in_place=False))
        return result

    def _may_defer(self, target: Tensor, sources: list[Tensor]) -> bool:
        """A storage that cannot be resized is shared with numpy, a file or another process."""
        is_a_copy_of_a_storage = target.dtype == torch.uint8 and bool(sources) and sources[0].dtype == torch.uint8
        if target.nbytes < _LARGE or not (target.is_floating_point() or is_a_copy_of_a_storage):
            return False
        if not target.untyped_storage().resizable() and not (torch.cuda.is_initialized() and target.is_pinned()):
            return False
        self._filled_bytes += target.nbytes
        return self._filled_bytes > REAL_BYTES or bool(sources)

    def _costs_to_read(self, tensor: Tensor) -> bool:
        if self.has(tensor):
            return True
        if tensor.nbytes < _LARGE or not tensor.is_floating_point() or tensor.untyped_storage().resizable():
            return False
        return self._checkpoints.have(tensor.data_ptr())

    def _with_step(self, recipe: Recipe, call: Call, target: Tensor, *, is_in_place: bool) -> Recipe:
        args = call.args[1:] if is_in_place else call.args
        kwargs = dict(call.kwargs)
        if call.operator.is_random:  # its seed is drawn now
            kwargs["generator"] = int(torch.randint(2**62, (), generator=kwargs.get("generator"), device="cpu"))
        depths = [self._recipes[storage_id(each)].depth + 1 for each in _tensors_in(args) if self.has(each)]
        step = Step(call.operator.function, View.of(target), _mapped(args, self._as_it_is_now), kwargs, is_in_place)
        return Recipe(recipe.size, (*recipe.steps, step), max([recipe.depth, *depths]))

    def _as_it_is_now(self, tensor: Tensor) -> Input | Tensor:
        if self.has(tensor):
            return Input(self._recipes[storage_id(tensor)], View.of(tensor))
        if self._costs_to_read(tensor):
            return tensor.detach()
        return tensor.detach().clone()

    def _keep(self, tensor: Tensor, recipe: Recipe) -> None:
        key, storage = storage_id(tensor), tensor.untyped_storage()
        is_new = key not in self._recipes
        self._recipes[key] = recipe
        if is_new:
            self._watchers[key] = weakref.ref(storage, lambda _: self._recipes.pop(key, None))
            pages.clear(storage)
            self._on_growth()


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized
    return tensor.is_cpu and is_dense and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _is_a_whole_storage(tensor: Tensor) -> bool:
    return tensor.nbytes >= _LARGE and tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _mapped(value: Any, convert: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(each, convert) for each in value]
    if isinstance(value, Tensor):
        return convert(value)
    return value
