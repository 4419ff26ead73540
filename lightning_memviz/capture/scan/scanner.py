"""Scans a job's tensors: its model, optimizers, batch, and whatever its objects keep."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from lightning_memviz.capture import counters, strategies
from lightning_memviz.capture.adapter import TrainingAdapter
from lightning_memviz.capture.layers import Layers
from lightning_memviz.capture.scan.hooks import kept_by_hooks
from lightning_memviz.capture.scan.result import FreedStorages, ScanResult
from lightning_memviz.capture.scan.views import Views
from lightning_memviz.capture.scan.walker import AttributePath, Walked, Walker, has_objects, node_of
from lightning_memviz.capture.strategies.base import Shard
from lightning_memviz.capture.torch_private.modules import hooks_of, own_buffers, own_parameters
from lightning_memviz.capture.torch_private.tensors import is_fake, is_view, without_overrides
from lightning_memviz.model.capture import KeptView, Setup
from lightning_memviz.model.events import RESULT, Storages
from lightning_memviz.model.labels import BUFFERS, GRADIENTS, HOST, INPUTS, OPTIMIZER, PARAMETERS, RETAINED


class _NamedParameter(NamedTuple):
    tensor: Tensor
    layer: str
    name: str


_MAX_VIEWS = 8
Named = dict[int, _NamedParameter]  # by id
OnKept = Callable[[AttributePath, Tensor, int, bool], None]


class TensorScanner:
    """Good for one batch. It holds no tensor between calls."""

    def __init__(self, adapter: TrainingAdapter) -> None:
        self.adapter = adapter
        self.layers = Layers(adapter.model())
        self.strategies = strategies.detect(self.layers)
        # Of the last complete scan:
        self.walked = Walked()
        self.kept_views: dict[AttributePath, KeptView] = {}

    @property
    def has_fake_parameters(self) -> bool:
        parameters = (each for _, module in self.layers.modules for each in own_parameters(module).values())
        with without_overrides():
            kinds = (is_fake(each) for each in parameters if each is not None)
            return next(kinds, False) and all(kinds)

    def everything(
        self, batch: Any = None, results: Any = None, freed: FreedStorages | None = None, on_kept: OnKept | None = None
    ) -> Storages:
        """A complete scan.

        Args:
            results: What the step has computed. None before it has begun.
            on_kept: Called with ``(path, tensor, size, in_graph)`` for each buffer and retained tensor.
        """
        result = ScanResult(freed)
        with without_overrides():
            shards = self._claim_communication(result)
            plain = self._plain_parameters(shards)
            self._claim_parameters(result, shards, plain)
            self._claim_buffers(result, on_kept)
            self._claim_gradients(result, shards, plain)
            self._claim_optimizers(result, shards, plain)
            _claim_all(result, batch, INPUTS)
            self._claim_kept(result, plain, on_kept, in_step=results is not None)
            _claim_all(result, results, RESULT)
            return result.finish()

    def gradients(self, freed: FreedStorages) -> Storages:
        result = ScanResult(freed)
        with without_overrides():
            shards = self._claim_communication(result)
            self._claim_gradients(result, shards, self._plain_parameters(shards))
            return result.finish()

    def inputs(self, arguments: Any, freed: FreedStorages) -> Storages:
        result = ScanResult(freed)
        with without_overrides():
            _claim_all(result, arguments, INPUTS)
            return result.finish()

    def describe(self, setup: Setup) -> None:
        adapter, optimizers = self.adapter, list(self._optimizers())
        setup.model, setup.strategy, setup.torch_version = adapter.name, adapter.strategy_name(), str(torch.__version__)
        setup.precision = adapter.precision()
        if setup.device != str(adapter.device):  # the model has moved since an earlier batch
            setup.device, setup.capacity_bytes, setup.card = str(adapter.device), None, None
        views = {(each.layer, each.tensor): each for each in (*setup.kept_views, *self.kept_views.values())}
        setup.kept_views = sorted(views.values(), key=lambda each: -each.storage_bytes)[:_MAX_VIEWS]
        setup.capacity_bytes = setup.capacity_bytes or counters.capacity(adapter.device)
        setup.card = setup.card or counters.card(adapter.device)
        if setup.optimizers and not adapter.optimizers():  # a test after a fit leaves the fit's description
            return
        setup.optimizers = [type(each).__name__ for each in optimizers]
        setup.unfused_optimizers = [
            type(each).__name__
            for each in optimizers
            if _could_be_fused(each, adapter.device) and not adapter.forbids_fused_optimizers()
        ]
        given = (each for each in optimizers if any(group.get("foreach") for group in each.param_groups))
        setup.foreach_optimizers = [type(each).__name__ for each in given]
        for strategy in self.strategies:
            strategy.describe(setup)

    def _claim_communication(self, result: ScanResult) -> dict[int, Shard]:
        for strategy in self.strategies:
            strategy.claim_communication(result)
        return {id(shard.parameter): shard for strategy in self.strategies for shard in strategy.shards()}

    def _plain_parameters(self, shards: dict[int, Shard]) -> Named:
        found: Named = {}
        for layer, module in self.layers.modules:
            for name, parameter in own_parameters(module).items():
                if parameter is not None and id(parameter) not in found and id(parameter) not in shards:
                    found[id(parameter)] = _NamedParameter(parameter, layer, name)
        # Tensors outside the model are trained too, such as a loss's temperature.
        for optimizer in self._optimizers():
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if id(parameter) not in found and id(parameter) not in shards:
                        found[id(parameter)] = _NamedParameter(parameter, "", "")
        return found

    def _optimizers(self) -> Iterator[Optimizer]:
        for optimizer in self.adapter.optimizers():
            # ZeroRedundancyOptimizer and DeepSpeed keep this rank's state in an optimizer of their own.
            inner = vars(optimizer).get("optim" if isinstance(optimizer, Optimizer) else "optimizer")
            if isinstance(inner, Optimizer):
                yield inner
            elif isinstance(getattr(optimizer, "defaults", None), dict):
                yield optimizer

    def _claim_parameters(self, result: ScanResult, shards: dict[int, Shard], plain: Named) -> None:
        for strategy in self.strategies:
            strategy.claim_parameters(result)
        for shard in shards.values():
            if shard.data is not None:
                _claim_shard(result, shard.data, shard, PARAMETERS)
        for parameter, layer, name in plain.values():
            result.claim(parameter, layer, PARAMETERS, name)

    def _claim_gradients(self, result: ScanResult, shards: dict[int, Shard], plain: Named) -> None:
        for strategy in self.strategies:
            strategy.claim_gradients(result)
        for shard in shards.values():
            for gradient in shard.gradients:
                _claim_shard(result, gradient, shard, GRADIENTS)
        for parameter, layer, name in plain.values():
            if (type(parameter) is Parameter or _is_leaf(parameter)) and (grad := parameter.grad) is not None:
                result.claim(grad, layer, GRADIENTS, name)

    def _claim_buffers(self, result: ScanResult, on_kept: OnKept | None) -> None:
        for layer, module in self.layers.modules:
            for name, buffer in own_buffers(module).items():
                if buffer is not None and (size := result.claim(buffer, layer, BUFFERS, name)) and on_kept:
                    on_kept(AttributePath(self._path_of(layer), name, module), buffer, size, False)

    def _claim_optimizers(self, result: ScanResult, shards: dict[int, Shard], plain: Named) -> None:
        for optimizer in self._optimizers():
            for parameter, state in optimizer.state.items():
                if not isinstance(state, dict):
                    continue
                shard = shards.get(id(parameter))
                _, layer, name = plain.get(id(parameter), (None, "", ""))
                prefix = f"{name}." if name else ""
                for key, value in state.items():
                    for tensor in (value,) if type(value) is Tensor else _tensors_within(value):
                        if shard:
                            _claim_shard(result, tensor, shard, OPTIMIZER, f".{key}")
                        else:
                            result.claim(tensor, layer, OPTIMIZER, f"{prefix}{key}")

    def _claim_kept(self, result: ScanResult, plain: Named, on_kept: OnKept | None, *, in_step: bool) -> None:
        # Most modules have no attribute that could hold a tensor.
        modules = self.layers.modules
        roots = [(self._path_of(layer), module) for layer, module in modules if has_objects(module)]
        for layer, module in modules:
            if not (buffers := own_buffers(module)) and not hooks_of(module):
                continue
            graphs = [(name, each) for name, each in buffers.items() if each is not None and node_of(each)]
            for name, value in (*graphs, *kept_by_hooks(module)):
                roots.append((AttributePath(self._path_of(layer), name, module), value))
        for parameter, layer, name in plain.values():  # such as Megatron's main_grad
            for key, value in vars(parameter).items() if type(parameter) is Parameter else ():
                roots.append(
                    (AttributePath(AttributePath(self._path_of(layer), name, parameter), key, parameter), value)
                )
        outside = self.adapter.roots()
        optimizers = [*self.adapter.optimizers(), *self._optimizers()]
        # They come last, as an optimizer may refer to anything. Lookahead and EMA keep copies of the weights there.
        of_optimizers = [
            (AttributePath(AttributePath(None, type(optimizer).__name__), key, optimizer), value)
            for optimizer in optimizers
            for key, value in vars(optimizer).items()
            if key not in ("state", "param_groups")
        ]
        optimizer_names = {path.root for path, _ in of_optimizers}
        named = {id(root.value) for root in outside}  # a hook may be a method of one of these
        roots = [(path, value) for path, value in roots if id(value) not in named or path.layer is not None]
        roots += [(AttributePath(None, root.name), root.value) for root in outside]
        views = Views()
        may_borrow = {root.name for root in outside if root.framework or root.variable}
        may_view = {root.name for root in outside if root.is_loader or root.variable}
        variables = {root.name for root in outside if root.variable and in_step}

        def visit(tensor: Tensor, path: AttributePath, in_graph: bool) -> None:
            if path.root in may_borrow and _is_borrowed(tensor):
                return
            if path.root in variables and (in_graph or node_of(tensor) or not (path.parent or path.closed)):
                result.claim(tensor, "", RESULT, str(path), whole=True)
                return
            layer, name = path.in_model()
            size = result.claim(
                tensor, layer, OPTIMIZER if path.root in optimizer_names else RETAINED, name, whole=True
            )
            if not in_graph and path.root not in may_view:
                views.add(path, tensor, size)
            if not in_graph and tensor.requires_grad and _is_leaf(tensor) and tensor.grad is not None:
                size += result.claim(tensor.grad, layer, RETAINED, name, whole=True)
            if size and on_kept:
                on_kept(path, tensor, size, in_graph)

        walker = Walker(visit, skip=[*optimizers, *self.adapter.excluded()])
        walker.walk(roots, (module for _, module in modules))
        walker.walk(of_optimizers)
        self.walked, self.kept_views = walker.walked, views.small_ones()

    def _path_of(self, layer: str) -> AttributePath:
        return AttributePath(None, f"{self.adapter.name}.{layer}" if layer else self.adapter.name, layer=layer)


def storages_in(values: Any) -> Storages:
    """Of a batch and its results."""
    result = ScanResult()
    with without_overrides():
        _claim_all(result, values, RESULT)
        return result.finish()


def _could_be_fused(optimizer: Optimizer, device: torch.device) -> bool:
    groups = optimizer.param_groups
    if "fused" not in optimizer.defaults or all(group.get("fused") for group in groups):
        return False
    if any(group.get("differentiable") for group in groups):
        return False
    if isinstance(optimizer, torch.optim.Adagrad) and device.type != HOST:
        return False
    parameters = (parameter for group in groups for parameter in group["params"])
    return all(
        each.is_floating_point() and (not each.is_leaf or each.grad is None or not each.grad.is_sparse)
        for each in parameters
    )


def _claim_shard(result: ScanResult, tensor: Tensor, shard: Shard, category: int, suffix: str = "") -> None:
    """Name a tensor that follows a sharded parameter: itself, its gradient, or a tensor of optimizer state."""
    if shard.flat:
        if shard.data is not None and tensor.shape == shard.data.shape:
            result.claim_flat(tensor, shard.parts, category, suffix, shard.unit)
        else:
            result.claim(tensor, shard.unit, category, suffix.removeprefix("."))
        return
    (part,) = shard.parts
    unsharded = part.full_numel * tensor.element_size() if tensor.shape == shard.parameter.shape else 0
    result.claim(tensor, part.layer, category, part.name + suffix, unsharded=unsharded, padding_of=shard.unit)


def _tensors_within(value: Any) -> list[Tensor]:
    """LBFGS keeps lists in its state, and Shampoo keeps dicts and objects."""
    found: list[Tensor] = []
    if type(value) not in (int, float):
        Walker(lambda tensor, path, in_graph: found.append(tensor), graphs=False).walk(
            [(AttributePath(None, ""), value)]
        )
    return found


def _claim_all(result: ScanResult, value: Any, category: int) -> None:
    def visit(tensor: Tensor, path: AttributePath, in_graph: bool) -> None:
        if category == RESULT or node_of(tensor) is None:
            result.claim(tensor, "", category, "", whole=category == RESULT)

    if value is not None:
        Walker(visit, graphs=category == RESULT).walk([(AttributePath(None, ""), value)])


def _is_leaf(tensor: Tensor) -> bool:
    return not is_view(tensor) and tensor.is_leaf


def _is_borrowed(tensor: Tensor) -> bool:
    """Whether the memory is NumPy's or a file's, not torch's. A mapped dataset may be far larger than the RAM."""
    try:
        return not tensor.untyped_storage().resizable()
    except RuntimeError:
        return False
