"""An object to put in the place of one that must do nothing, such as a logger in a plan."""

import inspect
from collections.abc import Iterator
from typing import Any


class Inert:
    """It takes any use, and does nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Inert()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_decorator = len(args) == 1 and not kwargs and inspect.isfunction(args[0])
        if is_decorator:
            return args[0]
        return Inert()

    def __getitem__(self, key: Any) -> Any:
        return Inert()

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def __or__(self, other: Any) -> Any:  # in a type annotation
        return self

    __ror__ = __or__

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return ()

    def __str__(self) -> str:
        return "plan"

    __fspath__ = __str__

    def __add__(self, other: Any) -> Any:
        return other

    __radd__ = __add__


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
