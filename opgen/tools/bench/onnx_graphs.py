"""Makes a call of ONNX Runtime from a few nodes in ONNX's text format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from opgen.ir import dtypes
from opgen.tools.bench.forms import Absent
from opgen.tools.bench.timing import Thunk

_HEADER = '<ir_version: 11, opset_import: ["" : 23, "com.microsoft" : 1]>'
_FATAL = 4  # the only severity that is logged: errors are raised anyway


class Graph(NamedTuple):
    nodes: str
    inputs: Mapping[str, Any]  # NumPy's arrays, which ONNX Runtime reads in place
    outputs: str = "y"
    # Of the results, if the nodes give others. A last Reshape would copy, and NumPy's does not.
    shapes: Sequence[Sequence[int]] = ()


def _declared(name: str, array: Any) -> str:
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return f"{onnx.TensorProto.DataType.Name(code).lower()}{list(array.shape) or ''} {name}"


def _session(graph: Graph, threads: int) -> Any:
    if any(each.dtype.name in dtypes.FROM_ML_DTYPES for each in graph.inputs.values()):
        raise Absent
    inputs = ", ".join(_declared(*each) for each in graph.inputs.items())
    text = f"{_HEADER} op ({inputs}) => ({graph.outputs}) {{{graph.nodes}}}"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = _FATAL
    try:
        return onnxruntime.InferenceSession(
            onnx.parser.parse_model(text).SerializeToString(),
            options,
            ["CPUExecutionProvider"],
            # That would remove a Dropout whose mask is unused, even in training.
            disabled_optimizers=["EliminateDropout"],
        )
    except (errors.NotImplemented, errors.InvalidGraph):  # It has no kernel for these types.
        raise Absent from None


def bind(graph: Graph, threads: int) -> Thunk:
    """The first call builds the session. Later ones write to the same results, by an I/O binding.

    That is the fastest way to call it. `run` would take the same memory from its arena each time.
    """

    @cache
    def prepared() -> tuple[Any, Any, list[Any]]:
        session = _session(graph, threads)
        binding = session.io_binding()
        for name, array in graph.inputs.items():
            binding.bind_cpu_input(name, array)
        for name in graph.outputs.split(", "):
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        results = [each.numpy() for each in binding.get_outputs()]
        shaped = [each.reshape(shape) for each, shape in zip(results, graph.shapes)]
        return session, binding, shaped or results

    def call() -> Any:
        session, binding, results = prepared()
        session.run_with_iobinding(binding)
        return results

    return call
