"""Writing small ONNX graphs directly, which needs no exporter."""

from typing import Any

import numpy as np
import onnxruntime
from onnx import NodeProto, TensorProto, helper, numpy_helper

_OPSET, _IR_VERSION = 20, 9
_RUNTIME_DOMAIN = "com.microsoft"
_RUNTIME_OPERATORS = ("DynamicQuantizeMatMul", "FusedMatMul", "MultiHeadAttention", "SkipLayerNormalization")
_LOG_ERRORS_ONLY = 3  # ONNX Runtime's severity level


class Graph:
    """A graph with these inputs, of these NumPy types. A string names one of its values."""

    def __init__(self, **inputs: type) -> None:
        self._inputs = [_describe(name, dtype) for name, dtype in inputs.items()]
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return the name of its output. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output, domain = f"node_{len(self._nodes)}", _RUNTIME_DOMAIN if operator in _RUNTIME_OPERATORS else ""
        self._nodes.append(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def session(self, output: str, dtype: type) -> Any:
        """Return an ONNX Runtime session that computes `output` on the calling thread."""
        graph = helper.make_graph(self._nodes, "graph", self._inputs, [_describe(output, dtype)], self._constants)
        opsets = [helper.make_opsetid("", _OPSET), helper.make_opsetid(_RUNTIME_DOMAIN, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = _LOG_ERRORS_ONLY
        options.enable_cpu_mem_arena = False  # or each of many sessions would keep its own largest batch
        options.enable_mem_pattern = False
        # Its rewriting of graphs changes with its releases, and would change the vectors.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def _constant(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(value), f"constant_{len(self._constants)}"))
        return self._constants[-1].name


def _describe(name: str, dtype: type) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)
