"""Sets memory aside for the CUDA context, and for each of NCCL's communicators from its first use."""

from lightning_memviz.plan.protocol import Request, Result
from lightning_memviz.plan.worker.emulation import device
from lightning_memviz.plan.worker.torch_private.collectives import communicator_of
from lightning_memviz.plan.worker.torch_private.dispatcher import Call


class Communicators:
    def __init__(self, request: Request, result: Result) -> None:
        self._request, self._result = request, result
        self._used: set[object] = set()
        self._set_aside()

    def note(self, call: Call) -> None:
        if communicator := communicator_of(call):
            self._used.add(communicator)
            self._result.uses_all_to_all |= call.operator.name.startswith("alltoall")
            self._set_aside()

    def _set_aside(self) -> None:
        allowance = self._request.machine.allowance(len(self._used), uses_all_to_all=self._result.uses_all_to_all)
        self._result.allowance, self._result.communicators = allowance, len(self._used)
        device.set_allowance(allowance.size(high=self._request.has_high_allowance))
