"""This module sees each operator just before its CUDA kernel.

A dispatch mode would do that too, but torch takes other paths under one, and they allocate differently.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_memviz.capture.torch_private import C
from lightning_memviz.capture.torch_private.dynamo import hide_from_dynamo
from lightning_memviz.frames import is_frameworks_module
from lightning_memviz.patching import pass_on

_KEY = "BackendSelect"  # the last key before a device's kernel, which every call passes through
_NUMBERS = (int, float, complex)
# torch calls these with a number that it has put on the device, and cannot hand such a tensor to Python.
_UNREACHABLE = ("pow.Tensor_Tensor_out",)
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do
_WITH_OTHER_KERNELS = ("copy_", "mkldnn_convolution")  # they read memory in a kernel that serves all devices


class AtenOperator(NamedTuple):
    name: str  # such as "add_", for all its overloads
    function: Any
    written: tuple[int | str, ...]  # the arguments that it changes: a position, or the keyword of an `out`
    is_pointwise: bool
    is_random: bool


class Call(NamedTuple):
    operator: AtenOperator
    args: Sequence[Any]
    kwargs: dict[str, Any]
    run_kernel: Callable[[], Any]


Handler = Callable[[Call], Any]


def intercept_operators(on_cuda: Handler, on_the_host: Handler) -> None:
    """A handler gets each call on its device that is no view, and returns the result."""
    library = _new_library("aten")
    has_kernel = C._dispatch_has_kernel_for_dispatch_key
    for full_name in C._dispatch_get_all_op_names():
        namespace, _, overload = full_name.partition("::")
        if namespace != "aten" or overload in _UNREACHABLE or has_kernel(full_name, _KEY):
            continue
        if has_kernel(full_name, "CUDA") or overload in _WITH_OTHER_KERNELS:
            handlers = {C.DispatchKey.CUDA: on_cuda, C.DispatchKey.CPU: on_the_host}
        elif has_kernel(full_name, "CPU"):
            handlers = {C.DispatchKey.CPU: on_the_host}
        else:
            continue
        if operator := _describe(overload):
            library.impl(overload, _kernel(operator, handlers), _KEY, with_keyset=True)


def intercept_collectives(handler: Callable[[Call], Any]) -> None:
    """The handler gets each call of a process group with CUDA tensors, also those from C++."""
    library = _new_library("c10d")
    for full_name in C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "c10d" and name != "check_for_nan":
            operator = AtenOperator(name, getattr(torch.ops.c10d, name).default, (), False, False)
            library.impl(name, _kernel(operator, {C.DispatchKey.CUDA: handler}), _KEY, with_keyset=True)


def replace_kernel(full_name: str, key: str, kernel: Callable[..., Any]) -> None:
    namespace, _, name = full_name.partition("::")
    hide_from_dynamo(kernel)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch tells of each kernel that is replaced
        _new_library(namespace).impl(name, kernel, key)


def parts_of(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the indices and the values of a tensor in COO format, even if it is not coalesced."""
    return sparse._indices(), sparse._values()


def _new_library(namespace: str) -> torch.library.Library:
    library = torch.library.Library(namespace, "IMPL")
    _libraries.append(library)
    return library


def _describe(overload: str) -> AtenOperator | None:
    """Returns the operator, or None for one that changes only how a tensor looks at its storage."""
    name, _, variant = overload.partition(".")
    function = getattr(getattr(torch.ops.aten, name), variant or "default")
    tags = function.tags
    if function.is_view or torch.Tag.inplace_view in tags or name in ("set_", "is_set_to", "record_stream"):
        return None
    written = tuple(_written_arguments(function))
    return AtenOperator(name, function, written, torch.Tag.pointwise in tags, torch.Tag.nondeterministic_seeded in tags)


def _written_arguments(function: Any) -> Iterator[int | str]:
    for position, argument in enumerate(function._schema.arguments):
        if not (argument.alias_info and argument.alias_info.is_write):
            continue
        if argument.kwarg_only:
            yield argument.name
        else:
            yield position


def _kernel(operator: AtenOperator, handlers: dict[Any, Handler]) -> Callable[..., Any]:
    below = C._dispatch_keyset_full_after(getattr(C.DispatchKey, _KEY))
    set_eval_frame = C._dynamo.eval_frame.set_eval_frame
    redispatch = operator.function._handle.redispatch_boxed
    arguments = operator.function._schema.arguments
    tensors = [
        position for position, each in enumerate(arguments) if str(each.type) == "Tensor" and not each.kwarg_only
    ]

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        keys &= below
        before = set_eval_frame(None)  # compiled code may be running, and Dynamo would compile the handler
        try:
            with C.DisableTorchFunction():
                if any(isinstance(args[position], _NUMBERS) for position in tensors):
                    args = _with_tensors_for_numbers(args, tensors)
                handler = handlers.get(keys.highestPriorityTypeId())
                if not handler:
                    return pass_on(redispatch, keys, *args, **kwargs)
                return handler(Call(operator, args, kwargs, partial(pass_on, redispatch, keys, *args, **kwargs)))
        finally:
            set_eval_frame(before)

    hide_from_dynamo(kernel)
    return kernel


def _with_tensors_for_numbers(args: Sequence[Any], positions: list[int]) -> tuple[Any, ...]:
    """Turns the numbers at those positions into tensors, whose types promote as the numbers would.

    torch hands us the 2 of `x * 2` as a number, and takes back only a tensor.
    """
    converted = list(args)
    others = [args[position] for position in positions if isinstance(args[position], Tensor)]
    for position in positions:
        number = args[position]
        if not isinstance(number, _NUMBERS):
            continue
        dtype = torch.float64 if type(number) is float else None
        tensor = torch.tensor(number, dtype=dtype, device="cpu")
        if others:
            wanted = torch.result_type(others[-1], number)
            if torch.result_type(others[-1], tensor) != wanted:
                tensor = tensor.to(wanted)
        else:
            tensor = tensor.to(torch.result_type(number, number))
        converted[position] = tensor
    return tuple(converted)


def storage_id(tensor: Tensor) -> int:
    """Identifies the tensor's storage, and makes no Python object for it.

    Such an object would keep autograd from adding gradients in place.
    """
    address: int = C._storage_address(tensor)
    return address


def arguments_by_name(call: Call) -> dict[str, Any]:
    """Returns all of a call's arguments, with the defaults that it has left out."""
    arguments = call.operator.function._schema.arguments
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    return defaults | {each.name: value for each, value in zip(arguments, call.args, strict=False)} | call.kwargs


def is_a_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def count_gradient_hooks(weight: Tensor) -> int:
    """Counts the user's own, and none of a framework's."""
    hooks = [*(weight._backward_hooks or {}).values(), *(weight._post_accumulate_grad_hooks or {}).values()]
    return sum(not is_frameworks_module(getattr(getattr(each, "func", each), "__module__", "")) for each in hooks)


def tensor_over(storage: Any) -> torch.Tensor:
    """Takes a TypedStorage, whose public methods all warn that it is deprecated."""
    untyped = storage._untyped_storage
    return torch.empty(0, dtype=storage.dtype, device=untyped.device).set_(untyped)
