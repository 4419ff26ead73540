"""The kinds of value in a capture's JSON. Each can encode a value, and check and decode one."""

import base64
import binascii
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from lightning_memviz.errors import MemvizError
from lightning_memviz.model.blocks import MAX_NUMBER, Column

# The ranks of a job record mostly the same columns, and a thousand ranks are held at once. Equal columns are shared.
_columns: weakref.WeakValueDictionary[int, Column] = weakref.WeakValueDictionary()


class Field(Protocol):
    def encode(self, value: Any) -> Any: ...

    def decode(self, value: Any, key: str) -> Any: ...


def require(condition: bool, key: str) -> None:
    if not condition:
        raise MemvizError(f"the capture is damaged (bad or missing {key!r})")


class Scalar:
    def __init__(self, *types: type) -> None:
        self._types = set(types)

    def or_null(self) -> "Scalar":
        return Scalar(*self._types, type(None))

    def encode(self, value: Any) -> Any:
        return value

    def decode(self, value: Any, key: str) -> Any:
        self.check_all([value], key)
        return value

    def check_all(self, values: Sequence[Any], key: str) -> None:
        require(set(map(type, values)) <= self._types, key)
        if int in self._types:
            require(sum(map(abs, filter(None, values))) < MAX_NUMBER * len(values), key)  # false for NaN too


INTEGER, NUMBER, TEXT, FLAG = Scalar(int), Scalar(int, float), Scalar(str), Scalar(bool)


class Texts:
    """A list of strings."""

    def encode(self, value: list[str]) -> list[str]:
        return value

    def decode(self, value: Any, key: str) -> list[str]:
        require(type(value) is list, key)
        TEXT.check_all(value, key)
        return list(map(sys.intern, value))


class PackedColumn:
    """Unsigned little-endian integers, as base64."""

    def encode(self, value: Column) -> dict[str, Any]:
        return {"width": value.itemsize, "base64": base64.b64encode(value.astype(f"<u{value.itemsize}").data).decode()}

    def decode(self, value: Any, key: str) -> Column:
        require(type(value) is dict and type(value.get("width")) is int and value["width"] in (1, 2, 4, 8), key)
        try:
            raw = binascii.a2b_base64(value.get("base64"))
            column = np.frombuffer(raw, f"<u{value['width']}")
        except (TypeError, ValueError):
            require(False, key)
        known = _columns.setdefault(hash(raw), column)
        return known if known.base == raw and known.dtype == column.dtype else column


class SparseColumn(PackedColumn):
    """A column that is left empty when all of it is zero."""

    def encode(self, value: Column) -> dict[str, Any]:
        return super().encode(value if value.any() else value[:0])


class Record:
    """A JSON object. Each keyword is a key of the file, with the attribute that it holds and the kind of its value."""

    def __init__(self, make: Callable[..., Any], /, **keys: tuple[str, Field]) -> None:
        self._make, self._keys = make, keys

    def encode(self, value: Any) -> dict[str, Any]:
        values = {key: (field, getattr(value, attribute)) for key, (attribute, field) in self._keys.items()}
        return {key: field.encode(each) for key, (field, each) in values.items() if type(field) is not Optional or each}

    def decode(self, value: Any, key: str) -> Any:
        require(type(value) is dict, key)
        return self._make(**{name: field.decode(value.get(key), key) for key, (name, field) in self._keys.items()})


class OrNull:
    def __init__(self, field: Field) -> None:
        self._field = field

    def encode(self, value: Any) -> Any:
        return None if value is None else self._field.encode(value)

    def decode(self, value: Any, key: str) -> Any:
        return None if value is None else self._field.decode(value, key)


class Optional:
    """A key that is left out when its value is empty."""

    def __init__(self, field: Field, empty: Any = None) -> None:
        self._field, self._empty = field, empty

    def encode(self, value: Any) -> Any:
        return self._field.encode(value)

    def decode(self, value: Any, key: str) -> Any:
        return self._empty if value is None else self._field.decode(value, key)


class ListOf:
    def __init__(self, item: Field) -> None:
        self._item = item

    def encode(self, value: list[Any]) -> list[Any]:
        return [self._item.encode(item) for item in value]

    def decode(self, value: Any, key: str) -> list[Any]:
        require(type(value) is list, key)
        return [self._item.decode(item, key) for item in value]


class Rows:
    """Many small records, each as a list of values. The keywords are the attributes, in the file's order."""

    def __init__(self, make: Callable[..., Any], /, **attributes: Scalar) -> None:
        self._make, self._attributes = make, attributes

    def encode(self, value: list[Any]) -> list[list[Any]]:
        return [[getattr(row, name) for name in self._attributes] for row in value]

    def decode(self, value: Any, key: str) -> list[Any]:
        require(type(value) is list and set(map(type, value)) <= {list}, key)
        require(set(map(len, value)) <= {len(self._attributes)}, key)
        for field, column in zip(self._attributes.values(), zip(*value, strict=True), strict=False):
            field.check_all(column, key)
        return [self._make(**dict(zip(self._attributes, row, strict=True))) for row in value]
