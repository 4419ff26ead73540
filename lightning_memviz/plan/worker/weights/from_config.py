"""Makes up the checkpoint of a model of transformers or diffusers from its configuration."""

import copy
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning_memviz import debug, patching
from lightning_memviz.model.notes import Note, NoteKind
from lightning_memviz.patching import Function, Target
from lightning_memviz.plan.overlay.downloads import has_a_hole
from lightning_memviz.plan.protocol import note_on_the_way, scratch_folder
from lightning_memviz.plan.worker.weights import hub, sparse_file

_PURPOSE = "make up the weights that are absent"
TRANSFORMERS = Target("transformers.modeling_utils", "PreTrainedModel.from_pretrained", _PURPOSE)
DIFFUSERS = Target("diffusers.models.modeling_utils", "ModelMixin.from_pretrained", _PURPOSE)
PIPELINE = Target("diffusers.pipelines.pipeline_utils", "DiffusionPipeline.from_pretrained", _PURPOSE)
_OF_THE_HUB = ("subfolder", "cache_dir", "revision", "token")
_OF_THE_FILES = ("subfolder", "revision", "variant", "use_safetensors", "_commit_hash")
_LARGEST_PLACEHOLDER = 1024  # bytes. A pointer of Git LFS has about 130.

Skeleton = Callable[[Any, Path, dict[str, Any]], Any]


def make_up_checkpoints() -> None:
    patching.wrap(TRANSFORMERS, partial(_load, _transformers_skeleton, "model.safetensors"))
    patching.wrap(DIFFUSERS, partial(_load, _diffusers_skeleton, "diffusion_pytorch_model.safetensors"))
    patching.wrap(PIPELINE, _load_a_pipeline)


def _load_a_pipeline(load: Function, /, *args: Any, **kwargs: Any) -> Any:
    with hub.without_pickled_weights():
        return load(*args, **kwargs)


def _load(
    skeleton_of: Skeleton,
    file_name: str,
    load: Function,
    kind: Any,
    /,
    pretrained_model_name_or_path: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    name = pretrained_model_name_or_path
    try:
        with hub.without_pickled_weights():
            return load(kind, name, *args, **kwargs)
    except Exception as error:
        source = _folder_with_the_config(name, kwargs)
        if not source or _has_real_weights(source) or isinstance(error, sys.modules["torch"].OutOfMemoryError):
            raise
        debug.log("plan", f"the weights of {name} are made up, because loading ended in {error!r}")

    # The folder is the plan's own, so the checkpoint cannot reach one that the user lets the script change.
    folder = Path(tempfile.mkdtemp(dir=scratch_folder()))
    for file in source.glob("*.json"):
        if not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)
    kwargs = {key: value for key, value in kwargs.items() if key not in _OF_THE_FILES}
    with (folder / file_name).open("wb") as checkpoint:
        sparse_file.write(checkpoint, _distinct_tensors(skeleton_of(kind, folder, kwargs)))
    loaded = load(kind, str(folder), *args, **kwargs)
    _give_back_its_name(loaded[0] if isinstance(loaded, tuple) else loaded, str(name))
    note_on_the_way(Note(NoteKind.MADE_UP_WEIGHTS, str(name)))
    return loaded


def _folder_with_the_config(name: Any, kwargs: dict[str, Any]) -> Path | None:
    if name is None:
        return None
    if os.path.isdir(name):
        config = os.path.join(name, kwargs.get("subfolder") or "", "config.json")
        return Path(config).parent if os.path.isfile(config) else None
    options = {key: kwargs[key] for key in _OF_THE_HUB if kwargs.get(key)}
    try:
        client = sys.modules["huggingface_hub"]
        return Path(client.hf_hub_download(str(name), "config.json", local_files_only=True, **options)).parent
    except (OSError, ValueError):  # the hub has no such model, so the first error stands
        return None


def _has_real_weights(folder: Path) -> bool:
    for index in folder.glob("*.index*.json"):
        shards = set(json.loads(index.read_text()).get("weight_map", {}).values())
        if shards and all(_is_real(folder / shard) for shard in shards):
            return True
    whole_files = [*folder.glob("*model*.safetensors"), *folder.glob("*pytorch_model*.bin")]
    return any(_is_real(file) for file in whole_files if "-of-" not in file.name)


def _is_real(file: Path) -> bool:
    return file.exists() and file.stat().st_size > _LARGEST_PLACEHOLDER and not has_a_hole(file)


def _distinct_tensors(model: Any) -> dict[str, Any]:
    """A checkpoint has only the first of the weights that are tied."""
    first_names: dict[int, tuple[str, Any]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def _transformers_skeleton(kind: Any, folder: Path, kwargs: dict[str, Any]) -> Any:
    """Returns the model on the meta device. One that was stored for bitsandbytes is quantized as it is loaded."""
    torch, transformers = sys.modules["torch"], sys.modules["transformers"]
    stored = json.loads((folder / "config.json").read_text())
    quantization = stored.get("quantization_config") or {}
    if quantization.get("quant_method") == "bitsandbytes":
        del stored["quantization_config"]
        (folder / "config.json").write_text(json.dumps(stored))
        kwargs["quantization_config"] = transformers.BitsAndBytesConfig.from_dict(quantization)
        if hasattr(kwargs.get("config"), "quantization_config"):
            del kwargs["config"].quantization_config

    config = kwargs.get("config")
    if not isinstance(config, transformers.PretrainedConfig):
        config = kind.config_class.from_pretrained(folder)
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"  # the others may refuse float32, or the meta device
    with torch.device("meta"):
        model = kind(config)
    dtype = stored.get("dtype") or stored.get("torch_dtype")
    return model.to(getattr(torch, str(dtype), torch.float32))


def _diffusers_skeleton(kind: Any, folder: Path, kwargs: dict[str, Any]) -> Any:
    with sys.modules["torch"].device("meta"):
        return kind.from_config(kind.load_config(folder))


def _give_back_its_name(model: Any, name: str) -> None:
    """Scripts load the tokenizer by it."""
    if hasattr(model, "register_to_config"):
        model.register_to_config(_name_or_path=name)
    else:
        model.name_or_path = model.config.name_or_path = name
