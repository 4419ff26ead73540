"""The model's modules under the names that the user wrote, and which of them can take a hook."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_memviz.capture import torch_private

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_PARALLEL = (DistributedDataParallel, nn.DataParallel)
STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


class Layers:
    """A snapshot of the module tree, made anew for each traced batch as users change their models in mid-run."""

    def __init__(self, model: nn.Module) -> None:
        self.modules: list[tuple[str, nn.Module]] = []  # a module used twice is listed under its first name
        self.name_of: dict[int, str] = {}
        self.wrappers: set[int] = set()  # DDP and FSDP
        self.compiled: list[str] = []
        self.replicated: list[str] = []  # inside DataParallel
        self._unhookable: set[int] = set()
        self._visit(model, "", "", compiled=False)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.name_of.values()))

    def hookable(self) -> list[nn.Module]:
        """In a partly compiled model, the modules on which a hook changes nothing."""
        skipped = set(self._unhookable)
        for _, module in self.modules:
            if isinstance(module, nn.TransformerEncoderLayer) and not module.training:
                skipped.update(map(id, module.modules()))  # it leaves its fused path if any of these has a hook
        for _, module in reversed(self.modules):
            # With no mark inside it, all that the model allocates would pass for the wrapper's own.
            if id(module) in self.wrappers and skipped.intersection(map(id, module.children())):
                skipped.add(id(module))
        return [module for _, module in self.modules if id(module) not in skipped]

    def _visit(self, module: nn.Module, name: str, hooked_ancestor: str, *, compiled: bool) -> None:
        if id(module) in self.name_of:
            if compiled:  # shared between eager and compiled code
                self._unhookable.update(map(id, module.modules()))
            return
        self.name_of[id(module)] = name
        self.modules.append((name, module))
        children = torch_private.children(module)

        if not compiled:
            if torch_private.is_compiled_in_place(module) or (not name and _has_compiled(module, STEP_METHODS)):
                compiled = True
                self._mark_compiled(hooked_ancestor)
            elif not isinstance(module, _CONTAINERS):  # which are never called
                hooked_ancestor = name
        if compiled:
            self._unhookable.add(id(module))
        elif torch_private.is_compile_wrapper(module) or _has_compiled(module, ("forward",)):
            compiled = True
            self._mark_compiled(name)
        if not children:
            return

        parallel = isinstance(module, _PARALLEL)
        if isinstance(module, nn.DataParallel):
            self.replicated.append(name)
        elif parallel or torch_private.fsdp1_is_wrapper(module):
            self.wrappers.add(id(module))
        for key, child in children.items():
            if child is None:
                continue
            if (parallel and key == "module") or torch_private.is_wrapper_child(key):
                path = name
            else:
                path = f"{name}.{key}" if name else key
            self._visit(child, path, hooked_ancestor, compiled=compiled)

    def _mark_compiled(self, name: str) -> None:
        if name not in self.compiled:
            self.compiled.append(name)


def class_name(module: nn.Module) -> str:
    """As the user wrote it. ``fully_shard`` gives a module a class of its own making, whose last base is the user's."""
    kind = type(module)
    made_up = torch_private.is_fsdp2(module) and kind.__name__ == f"FSDP{kind.__bases__[-1].__name__}"
    return (kind.__bases__[-1] if made_up else kind).__name__


def _has_compiled(module: nn.Module, methods: tuple[str, ...]) -> bool:
    for method in methods:
        function = module.__dict__.get(method) or getattr(type(module), method, None)
        if torch_private.is_compiled_function(function):
            return True
    return False
