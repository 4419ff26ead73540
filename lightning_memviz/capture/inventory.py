"""Takes the census of a subject: its model, optimizers, batch, and whatever its objects keep."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from lightning_memviz.capture import strategies, torch_private
from lightning_memviz.capture.census import Census, Deaths, tensors_in
from lightning_memviz.capture.layers import Layers
from lightning_memviz.capture.reachable import Path, Walker, has_objects, node_of
from lightning_memviz.capture.strategies.base import Shard
from lightning_memviz.capture.subject import Subject
from lightning_memviz.events import RESULT, Storages
from lightning_memviz.records import BUFFERS, GRADIENTS, INPUTS, OPTIMIZER, PARAMETERS, RETAINED, Setup

Named = dict[int, tuple[Tensor, str, str]]  # parameters by id, with their layer and name
OnKept = Callable[[Path, Tensor, int, bool], None]


class Inventory:
    """Good for one batch. It holds no tensor between calls."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.layers = Layers(subject.model())
        self.strategies = strategies.detect(self.layers)
        self.unfinished: list[Path] = []  # where the last search ran out of time

    def everything(
        self, batch: Any = None, results: Any = None, deaths: Deaths | None = None, on_kept: OnKept | None = None
    ) -> Storages:
        """The whole census.

        Args:
            results: What the step has computed. None before it has begun.
            on_kept: Called with ``(path, tensor, size, in_graph)`` for each buffer and retained tensor.
        """
        census = Census(deaths)
        with torch_private.without_overrides():
            shards = self._claim_communication(census)
            plain = self._plain_parameters(shards)
            _claim_parameters(census, shards, plain)
            self._claim_buffers(census, on_kept)
            _claim_gradients(census, shards, plain)
            self._claim_optimizers(census, shards, plain)
            _claim_all(census, batch, INPUTS)
            self._claim_kept(census, on_kept, in_step=results is not None)
            _claim_all(census, results, RESULT)
            return census.finish()

    def gradients(self, deaths: Deaths) -> Storages:
        census = Census(deaths)
        with torch_private.without_overrides():
            shards = self._claim_communication(census)
            _claim_gradients(census, shards, self._plain_parameters(shards))
            return census.finish()

    def inputs(self, arguments: Any, deaths: Deaths) -> Storages:
        census = Census(deaths)
        with torch_private.without_overrides():
            _claim_all(census, arguments, INPUTS)
            return census.finish()

    def describe(self, setup: Setup) -> None:
        optimizers = list(self._optimizers())
        setup.optimizers = [type(each).__name__ for each in optimizers]
        setup.unfused_optimizers = [
            type(each).__name__
            for each in optimizers
            if "fused" in each.defaults and not all(group.get("fused") for group in each.param_groups)
        ]
        setup.fsdp_units = self.units()
        for strategy in self.strategies:
            strategy.describe(setup)

    def units(self) -> list[str]:
        return [unit for strategy in self.strategies for unit in strategy.units()]

    def _claim_communication(self, census: Census) -> dict[int, Shard]:
        for strategy in self.strategies:
            strategy.claim_communication(census)
        return {id(shard.parameter): shard for strategy in self.strategies for shard in strategy.shards()}

    def _plain_parameters(self, shards: dict[int, Shard]) -> Named:
        found: Named = {}
        for layer, module in self.layers.modules:
            for name, parameter in torch_private.own_parameters(module).items():
                if parameter is not None and id(parameter) not in found and id(parameter) not in shards:
                    found[id(parameter)] = (parameter, layer, name)
        # Tensors outside the model are trained too, such as a loss's temperature.
        for optimizer in self._optimizers():
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if id(parameter) not in found and id(parameter) not in shards:
                        found[id(parameter)] = (parameter, "", "")
        return found

    def _optimizers(self) -> Iterator[Optimizer]:
        for optimizer in self.subject.optimizers():
            # ZeroRedundancyOptimizer keeps this rank's state in an optimizer of its own.
            inner = vars(optimizer).get("optim")
            if isinstance(inner, Optimizer):
                yield inner
            elif isinstance(getattr(optimizer, "defaults", None), dict):
                yield optimizer

    def _claim_buffers(self, census: Census, on_kept: OnKept | None) -> None:
        for layer, module in self.layers.modules:
            for name, buffer in torch_private.own_buffers(module).items():
                if buffer is not None and (size := census.claim(buffer, layer, BUFFERS, name)) and on_kept:
                    on_kept(Path(self._path_of(layer), name, module), buffer, size, False)

    def _claim_optimizers(self, census: Census, shards: dict[int, Shard], plain: Named) -> None:
        for optimizer in self._optimizers():
            for parameter, state in optimizer.state.items():
                if not isinstance(state, dict):
                    continue
                shard = shards.get(id(parameter))
                _, layer, name = plain.get(id(parameter), (None, "", ""))
                prefix = f"{name}." if name else ""
                for key, value in state.items():
                    for tensor in (value,) if type(value) is Tensor else tensors_in(value):  # LBFGS keeps lists
                        if shard:
                            _claim_shard(census, tensor, shard, OPTIMIZER, f".{key}")
                        else:
                            census.claim(tensor, layer, OPTIMIZER, f"{prefix}{key}")

    def _claim_kept(self, census: Census, on_kept: OnKept | None, *, in_step: bool) -> None:
        # Most modules have no attribute that could hold a tensor.
        modules = self.layers.modules
        roots = [(self._path_of(layer), module) for layer, module in modules if has_objects(module)]
        outside = self.subject.roots()
        roots += [(Path(None, root.name), root.value) for root in outside]
        loaders = {root.name for root in outside if root.framework or root.variable}
        variables = {root.name for root in outside if root.variable and in_step}

        def visit(tensor: Tensor, path: Path, in_graph: bool) -> None:
            if path.root in loaders and _is_borrowed(tensor):
                return
            if path.root in variables and (in_graph or node_of(tensor) or not (path.parent or path.closed)):
                census.claim(tensor, "", RESULT, "", whole=True)
                return
            layer, name = path.in_model()
            size = census.claim(tensor, layer, RETAINED, name, whole=True)
            if not in_graph and tensor.requires_grad and _is_leaf(tensor) and tensor.grad is not None:
                size += census.claim(tensor.grad, layer, RETAINED, name, whole=True)
            if size and on_kept:
                on_kept(path, tensor, size, in_graph)

        walker = Walker(visit, skip=[*self.subject.optimizers(), *self._optimizers(), *self.subject.barren()])
        walker.walk(roots, (module for _, module in modules))
        self.unfinished = walker.unfinished

    def _path_of(self, layer: str) -> Path:
        return Path(None, f"{self.subject.name}.{layer}" if layer else self.subject.name, layer=layer)


def _claim_parameters(census: Census, shards: dict[int, Shard], plain: Named) -> None:
    for shard in shards.values():
        if shard.data is not None:
            _claim_shard(census, shard.data, shard, PARAMETERS)
    for parameter, layer, name in plain.values():
        census.claim(parameter, layer, PARAMETERS, name)


def _claim_gradients(census: Census, shards: dict[int, Shard], plain: Named) -> None:
    for shard in shards.values():
        for gradient in shard.gradients:
            _claim_shard(census, gradient, shard, GRADIENTS)
    for parameter, layer, name in plain.values():
        if (type(parameter) is Parameter or _is_leaf(parameter)) and (grad := parameter.grad) is not None:
            census.claim(grad, layer, GRADIENTS, name)


def _claim_shard(census: Census, tensor: Tensor, shard: Shard, category: int, suffix: str = "") -> None:
    """Name a tensor that follows a sharded parameter: itself, its gradient, or a piece of optimizer state."""
    if shard.flat:
        if shard.data is not None and tensor.shape == shard.data.shape:
            census.claim_flat(tensor, shard.parts, category, suffix, shard.unit)
        else:
            census.claim(tensor, shard.unit, category, suffix.removeprefix("."))
        return
    (part,) = shard.parts
    unsharded = part.full_numel * tensor.element_size() if tensor.shape == shard.parameter.shape else 0
    census.claim(tensor, part.layer, category, part.name + suffix, unsharded=unsharded, padding_of=shard.unit)


def _claim_all(census: Census, value: Any, category: int) -> None:
    def visit(tensor: Tensor, path: Path, in_graph: bool) -> None:
        if category == RESULT or node_of(tensor) is None:
            census.claim(tensor, "", category, "", whole=category == RESULT)

    if value is not None:
        Walker(visit, graphs=category == RESULT).walk([(Path(None, ""), value)])


def _is_leaf(tensor: Tensor) -> bool:
    return not torch_private.is_view(tensor) and tensor.is_leaf


def _is_borrowed(tensor: Tensor) -> bool:
    """Whether the memory is NumPy's or a file's, not torch's. A mapped dataset may be far larger than the RAM."""
    try:
        return not tensor.untyped_storage().resizable()
    except RuntimeError:
        return False
