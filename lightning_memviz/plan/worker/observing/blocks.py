"""Finds the layers that a model repeats."""

from torch import nn

from lightning_memviz.capture.layers import Layers, class_name
from lightning_memviz.model.names import is_within, joined
from lightning_memviz.model.script import RepeatedLayers

# Those of transformers, with the newest first, and that of diffusers.
_SWITCHES = ("activation_checkpointing_enable", "gradient_checkpointing_enable", "enable_gradient_checkpointing")


def of(model: nn.Module) -> RepeatedLayers:
    layers = dict(Layers(model).modules)  # a wrapper comes before what it wraps, and has the same name
    found = RepeatedLayers()
    for name, module in layers.items():
        if _is_a_block(name, layers) and not any(is_within(name, outer) for outer in found.classes):
            found.classes[name] = _full_class_name(module)
    for name, module in layers.items():
        is_trained = module.training and any(each.requires_grad for each in nn.Module.parameters(module))
        switches = [each for each in _SWITCHES if hasattr(type(module), each)]
        if switches and is_trained and any(is_within(block, name) for block in found.classes):
            found.own_switch = joined(name, switches[0])
            found.are_checkpointed = any(vars(each).get("gradient_checkpointing") for each in module.modules())
            break
    return found


def _is_a_block(name: str, layers: dict[str, nn.Module]) -> bool:
    parent, _, key = name.rpartition(".")
    module = layers[name]
    if not key.isdigit() or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    has_weights = next(nn.Module.parameters(module), None) is not None
    is_one_of_many = joined(parent, "0") in layers and joined(parent, "1") in layers
    return has_weights and is_one_of_many and next(module.children(), None) is not None


def _full_class_name(module: nn.Module) -> str:
    kind = next(kind for kind in type(module).__mro__ if kind.__name__ == class_name(module))
    return f"{kind.__module__}.{kind.__name__}"
