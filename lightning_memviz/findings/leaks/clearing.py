"""Whether an object's own hooks look as if they empty an attribute, judged from their bytecode.

Within one epoch, a list that will be cleared at its end grows exactly as a leak does. This is the only way to tell
them apart in time for a warning to be of use. It only ever delays a verdict.
"""

import dis
import types
from collections.abc import Iterator
from enum import IntEnum

from lightning_memviz.capture.class_cache import cache_by_class

_EMPTYING = ("clear", "reset")
_TRIMMING = ("pop", "popleft", "popitem")
_REACH = 5  # instructions from the attribute to the call: `self.seen["features"].clear()`


class Clearing(IntEnum):
    """What the owner's code suggests will happen to a growing attribute."""

    NEVER = 0
    EACH_EPOCH = 1
    SOMETIMES = 2


@cache_by_class
def clearing_of(kind: type, attribute: str) -> Clearing:
    methods = {
        name: member.__code__
        for ancestor in reversed(type.__getattribute__(kind, "__mro__"))
        for name, member in type.__getattribute__(ancestor, "__dict__").items()
        if type(member) is types.FunctionType
    }
    found = Clearing.NEVER
    for name, code in methods.items():
        per_batch = name.endswith("_step") or "_batch_" in name or name in ("forward", "update", "__call__")
        if not per_batch and not (name.startswith("on_") and name.endswith(("_start", "_end"))):
            continue
        if name.startswith(("on_fit_", "on_train_start", "on_train_end")):
            continue  # once a run is too seldom
        helpers = [methods[called] for called in code.co_names if called in methods and called != "__init__"]
        actions = {action for each in (code, *helpers) for action in _actions(each, attribute)}
        if per_batch and actions - {"assign"}:
            return Clearing.SOMETIMES
        if not per_batch and actions:
            found = Clearing.EACH_EPOCH
    return found


def _actions(code: types.CodeType, attribute: str) -> Iterator[str]:
    if attribute not in code.co_names:
        return
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.argval != attribute or "ATTR" not in instruction.opname:
            continue
        if not instruction.opname.startswith("LOAD"):
            yield "assign"
            continue
        for following in instructions[index + 1 : index + 1 + _REACH]:
            if following.opname == "DELETE_SUBSCR" or following.argval in _EMPTYING + _TRIMMING:
                yield "empty"
            elif following.opname == "STORE_SUBSCR":
                yield "assign"
            elif following.opname.startswith(("CALL", "PRECALL", "POP_TOP")) or following.argval == "self":
                break
            elif "SLICE" in following.opname and _assigns(instructions, attribute):
                yield "empty"  # self.recent = self.recent[-100:]


def _assigns(instructions: list[dis.Instruction], attribute: str) -> bool:
    return any(each.opname == "STORE_ATTR" and each.argval == attribute for each in instructions)
