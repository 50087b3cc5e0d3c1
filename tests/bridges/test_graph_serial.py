"""Graphs survive the trip to another process."""

import subprocess
import sys

import numpy as np
import pytest

from opgen import ops
from opgen.ir import build, serial
from opgen.ir.graph import Graph, Output
from opgen.ir.node import Kind
from opgen.runtime.op import op_of

RUN = """
import sys
import numpy as np
from opgen.ir import serial
from opgen.runtime.function import Function

function = Function(serial.loads(sys.stdin.buffer.read()))
print(function.run([np.array([0.5])], backend="numpy")[0].item())
"""


def test_a_deep_graph_runs_in_a_fresh_process():
    value = x = build.array_input("x", Kind.REAL)
    expected = 0.5
    for _ in range(3000):
        value, expected = build.apply("sin", value), np.sin(expected)
    data = serial.dumps(Graph("deep", (x,), (), (Output("y", value),), (), {}))
    done = subprocess.run([sys.executable, "-c", RUN], input=data, capture_output=True, check=True)
    assert float(done.stdout) == pytest.approx(expected, rel=1e-12)


def test_a_written_backward_is_refused():
    with pytest.raises(ValueError, match="written backward"):
        serial.dumps(op_of(ops.sigmoid)[0].forward.graph)
