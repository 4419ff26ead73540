"""Hooks that note when each layer's forward begins and ends. They touch no tensor."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lightning_memviz.capture.allocator import MAX_EVENTS, Session, now
from lightning_memviz.capture.layers import Layers
from lightning_memviz.events import Kind, Span


class PortableHook:
    """A hook that copies and pickles as one that does nothing."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (inert,)


def inert(*args: Any) -> None:
    """Users' pickles refer to this function by name, so it must stay where it is."""


class LayerMarks:
    """Hooks are in place from construction until ``remove``.

    Args:
        on_call: Gets the arguments of each outermost call.
        on_return: Gets each module as its forward ends.
    """

    def __init__(
        self,
        layers: Layers,
        session: Session,
        on_call: Callable[[Any], None] | None,
        on_return: Callable[[nn.Module], None] | None,
    ) -> None:
        self._layers = layers
        self._log: list[int] = []  # four entries a mark: time, sequence number, thread, and +/- the module's id
        log, known, heard, sequence_nr = self._log, layers.name_of, session.is_recording, session.sequence_nr
        depth = 0

        def enter(module: nn.Module, args: Any) -> None:
            nonlocal depth
            if not is_compiling() and id(module) in known and heard() and len(log) < 8 * MAX_EVENTS:
                if on_call and not depth:
                    on_call(args)
                depth += 1
                log.extend((now(), sequence_nr(), get_ident(), id(module)))

        def leave(module: nn.Module, args: Any, output: Any) -> None:
            nonlocal depth
            if not is_compiling() and id(module) in known and heard() and len(log) < 8 * MAX_EVENTS:
                if on_return:
                    on_return(module)
                depth -= 1
                log.extend((now(), sequence_nr(), get_ident(), -id(module)))

        # Global hooks leave nothing on the model, but compiled code would see them and be compiled again.
        self._handles = []
        if layers.compiled:
            before, after = PortableHook(enter), PortableHook(leave)
            for module in layers.hookable():
                with suppress(RuntimeError):  # a scripted module takes no hooks
                    self._handles.append(module.register_forward_pre_hook(before, prepend=True))
                    self._handles.append(module.register_forward_hook(after, always_call=True))
        else:
            self._handles.append(register_module_forward_pre_hook(enter))
            self._handles.append(register_module_forward_hook(leave, always_call=True))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def spans(self, convert: Callable[[int], int]) -> list[Span]:
        names, wrappers = self._layers.name_of, self._layers.wrappers
        spans = []
        running: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        entries = iter(self._log)
        for time, sequence_nr, thread, key in zip(entries, entries, entries, entries, strict=True):
            stack = running[thread]
            if key > 0:
                stack.append((key, time, sequence_nr))
            elif stack and stack[-1][0] == -key:
                key, start, first = stack.pop()
                kind = Kind.WRAPPER if key in wrappers else Kind.MODULE
                spans.append(Span(convert(start), convert(time), kind, names[key], first, sequence_nr))
        return spans
