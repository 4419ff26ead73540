"""The model's modules under the names that the user wrote."""

import weakref
from functools import partial

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_memviz.capture.torch_private.deepspeed import is_engine
from lightning_memviz.capture.torch_private.dynamo import is_compile_wrapper, is_compiled_function, is_compiled_in_place
from lightning_memviz.capture.torch_private.fsdp import fsdp1_is_wrapper, is_fsdp2
from lightning_memviz.capture.torch_private.modules import child_modules, is_wrapper_child
from lightning_memviz.model.labels import STEP_METHODS

_PARALLEL = (DistributedDataParallel, nn.DataParallel)


class Layers:
    """A snapshot of the module tree, made anew for each traced batch as users change their models in mid-run.

    It keeps no module alive, since a script may delete one in the middle of a batch.
    """

    def __init__(self, model: nn.Module) -> None:
        self._references: list[tuple[str, weakref.ref[nn.Module]]] = []
        self.name_of: dict[int, str] = {}
        self.wrappers: set[int] = set()  # DDP, FSDP and DeepSpeed's engine
        self.compiled: list[str] = []
        self.replicated: list[str] = []  # inside DataParallel
        self._visit(model, "", in_compiled=False)

    @property
    def modules(self) -> list[tuple[str, nn.Module]]:
        """Those that are still alive. A module that is used twice is listed under its first name."""
        found = [(name, reference()) for name, reference in self._references]
        return [(name, module) for name, module in found if module is not None]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._references))

    def _visit(self, module: nn.Module, name: str, *, in_compiled: bool) -> None:
        if id(module) in self.name_of:
            return
        self.name_of[id(module)] = name
        forget = partial(self.name_of.pop, id(module))  # another module may get its id
        self._references.append((name, weakref.ref(module, forget)))
        if not in_compiled and _is_compiled(module, ("forward",) if name else ("forward", *STEP_METHODS)):
            in_compiled = True
            self.compiled.append(name)
        children = child_modules(module)
        if not children:
            return

        parallel = "module" in children and (isinstance(module, _PARALLEL) or is_engine(module))
        if isinstance(module, nn.DataParallel):
            self.replicated.append(name)
        elif parallel or fsdp1_is_wrapper(module):
            self.wrappers.add(id(module))
        for key, child in children.items():
            if child is None:
                continue
            named_by_wrapper = (parallel and key == "module") or is_wrapper_child(key)
            self._visit(child, name if named_by_wrapper else f"{name}.{key}".removeprefix("."), in_compiled=in_compiled)


def class_name(module: nn.Module) -> str:
    """As the user wrote it. ``fully_shard`` gives a module a class of its own making, whose last base is the user's."""
    kind = type(module)
    made_up = is_fsdp2(module) and kind.__name__ == f"FSDP{kind.__bases__[-1].__name__}"
    return (kind.__bases__[-1] if made_up else kind).__name__


def _is_compiled(module: nn.Module, methods: tuple[str, ...]) -> bool:
    if is_compile_wrapper(module) or is_compiled_in_place(module):
        return True
    for method in methods:
        function = module.__dict__.get(method) or getattr(type(module), method, None)
        if is_compiled_function(function):
            return True
    return False
