"""Lists the functions that run a model in order to record it as a graph."""

from lightning_memviz.capture.torch_private import Functions

RECORD_A_GRAPH = (
    Functions(("torch.jit._trace",), ("trace", "trace_module", "_get_trace_graph")),
    Functions(("torch.fx._symbolic_trace",), ("trace",)),  # also make_fx
    Functions(("torch.export", "torch.export._trace", "torch.onnx", "torch.onnx.utils"), ("export", "_export")),
)
