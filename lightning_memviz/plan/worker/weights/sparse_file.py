"""A safetensors file that is a header and a hole. It takes no room on the disk, and all its values read as zero."""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO

LENGTH_BYTES = 8  # the file begins with the length of its header
_TYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL", "uint8": "U8"}
_TYPES |= {"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "complex64": "C64"}
_TYPES |= {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}


def write(file: BinaryIO, tensors: Mapping[str, Any]) -> None:
    """Takes only the names, the shapes and the types of the tensors."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    # With the widest types first, each tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        start, end = end, end + tensor.nbytes
        kind = _TYPES[str(tensor.dtype).removeprefix("torch.")]
        header[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    file.truncate(file.tell() + end)
