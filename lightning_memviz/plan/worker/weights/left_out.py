"""PEFT, timm and torchvision load weights into a model that is already whole. If those are absent, it keeps its own."""

import os
from typing import Any

from lightning_memviz import debug, patching
from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.patching import Function, Target
from lightning_memviz.plan.protocol import note_on_the_way

_PURPOSE = "plan a model whose weights are absent"
TIMM = Target("timm.models._builder", "load_pretrained", _PURPOSE)
PEFT_FILES = [Target(module, "load_peft_weights", _PURPOSE) for module in ("peft.peft_model", "peft")]
PEFT_LOADS = [Target(module, "set_peft_model_state_dict", _PURPOSE) for module in ("peft.peft_model", "peft")]
TORCHVISION = Target("torchvision.models._api", "WeightsEnum.get_state_dict", _PURPOSE)
STATE_LOAD = Target("torch.nn", "Module.load_state_dict", _PURPOSE)


class _NoWeights(dict[str, Any]):
    """It takes the place of a state dict, and loading it changes nothing."""


def keep_first_weights() -> None:
    patching.wrap(TIMM, _load_for_timm)
    for target in PEFT_FILES:
        patching.wrap(target, _read_for_peft)
    for target in PEFT_LOADS:
        patching.wrap(target, _load_for_peft)
    patching.wrap(TORCHVISION, _read_for_torchvision)
    patching.wrap(STATE_LOAD, _load_state)


def _note(name: object, error: Exception) -> None:
    debug.log("plan", f"the weights of {name} are made up, because loading ended in {error!r}")
    note_on_the_way(Note(NoteKind.MADE_UP_WEIGHTS, str(name)))


def _load_for_timm(load: Function, model: Any, pretrained_cfg: Any = None, *args: Any, **kwargs: Any) -> None:
    try:
        load(model, pretrained_cfg, *args, **kwargs)
    except (OSError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "No suitable checkpoints" not in str(error):
            raise
        settings = pretrained_cfg or {}
        _note(settings.get("hf_hub_id") or settings.get("architecture") or type(model).__name__, error)


def _read_for_peft(read: Function, model_id: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return read(model_id, *args, **kwargs)
    except (OSError, ValueError) as error:
        _note(os.fspath(model_id), error)
        return _NoWeights()


def _load_for_peft(load: Function, model: Any, peft_model_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(peft_model_state_dict, _NoWeights):
        return model.load_state_dict(peft_model_state_dict)
    return load(model, peft_model_state_dict, *args, **kwargs)


def _read_for_torchvision(read: Function, weights: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return read(weights, *args, **kwargs)
    except OSError as error:
        _note(weights, error)
        return _NoWeights()


def _load_state(load: Function, module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(state_dict, _NoWeights):
        return load(module, {}, strict=False)._replace(missing_keys=[])
    return load(module, state_dict, *args, **kwargs)
