"""Graphs survive the trip to another process, and what arrives is not trusted."""

import base64
import subprocess
import sys
import zlib

import numpy as np
import pytest

import opgen
from opgen import ops
from opgen.codegen import render
from opgen.ir import build, derive, evaluate, serial
from opgen.ir.graph import Graph, Output
from opgen.ir.node import Kind
from opgen.ir.structural import STRUCTURAL
from opgen.runtime import stored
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


def data_of(op):
    with stored.reading(stored.text_of(op_of(op)[0].forward)) as data:
        return data


def loaded(data):
    """Under a label of its own, so that it is not taken for a function of this process."""
    return stored.function_of(stored.packed("other", data))


def test_every_kind_of_node_can_be_stored():
    known = {*serial._SIGNATURES, "const"}
    assert {*evaluate._NUMERIC, *evaluate._OTHER, *STRUCTURAL} <= known


def test_gradients_and_batches_of_a_stored_function():
    x, scale = np.arange(6.0).reshape(2, 3), np.array([2.0, 5.0])
    own = opgen.loads(
        "inputs: [x, s]\noutputs: [y]\nforward: y = x * s\nbackward: dx = 7 * dy; ds = dy"
    )
    graph = derive.batched(op_of(own)[0].forward.graph, [0, 0], True)
    batch = op_of(own)[0].forward.derived("batch", lambda: graph)
    with stored.reading(stored.text_of(batch)) as data:
        function = loaded(data)
    np.testing.assert_array_equal(function.run([x, scale], backend="numpy")[0], x * scale[:, None])
    gradient = function.gradient_for([True, True]).function
    dx, dscale = gradient.run([x, scale, x], backend="numpy")
    np.testing.assert_array_equal(dx, 7 * x)
    np.testing.assert_array_equal(dscale, x.sum(1))


def test_any_change_to_the_text_is_noticed():
    text = stored.text_of(op_of(ops.relu)[0].forward)
    for at in range(len("relu"), len(text.rstrip("=")) - 1):
        for other in (text[:at], text[:at] + "AB"[text[at] == "A"] + text[at + 1 :]):
            with pytest.raises(ValueError, match="cannot read the stored graph `relu"):
                stored.function_of(other)


def with_rows(*rows, **changes):
    """A graph of one array `x`, which is node 0. Its result is the last row."""
    count = len(rows) + 1
    nodes = [*rows, ["const", ["b", True], []]]
    empty = {"name": "f", "seeds": 0, "built_in": [], "rules": [], "checks": []}
    given = {"parameters": [["R", False]], "nodes": nodes, "outputs": [[count - 1, count]]}
    return empty | given | changes


CODE = '__import__("os").abort() */ abort(); /*\n'
ABSURD = {
    "unknown op": with_rows([CODE, None, [0]]),
    "text for a number": with_rows(["const", ["r", CODE], []]),
    "text for a dtype": with_rows(["const", ["d", CODE], []], ["cast", None, [0, 1]]),
    "text for an axis": with_rows(["const", ["a", [CODE]], []], ["reduce", "sum", [0, 1]]),
    "text for a reduction": with_rows(["const", ["a", [-1]], []], ["reduce", CODE, [0, 1]]),
    "text for a draw": with_rows(["shape_of", None, [0]], ["uniform", CODE, [1, 2]], seeds=1),
    "text as an operand": with_rows(["const", ["t", CODE], []], ["add", None, [0, 1]]),
    "text as a result": with_rows(["const", ["t", CODE], []]),
    "an error's class": with_rows(checks=[[1, "f", "", [], "", "SystemExit"]]),
    "a cycle": with_rows(["exp", None, [1]]),
    "a negative position": with_rows(["exp", None, [-1]]),
    "too few operands": with_rows(["add", None, [0]]),
    "seeds": with_rows(seeds=10**15),
    "nodes": with_rows(*[["exp", None, [0]]] * (serial.MOST_NODES + 1)),
    "no graph": [[]],
}


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_data_is_refused(name):
    assert loaded(with_rows(["exp", None, [0]])).run([0.0], backend="numpy") == [1]
    with pytest.raises(ValueError, match="cannot read the stored graph"):
        loaded(ABSURD[name])


@pytest.mark.parametrize(("size", "message"), [(1 << 24, "too large"), (1 << 18, "recursion")])
def test_a_small_text_cannot_fill_the_memory_or_the_stack(size, message):
    text = "f:1:" + base64.urlsafe_b64encode(zlib.compress(b"[" * size)).decode()
    with pytest.raises(ValueError, match=message):
        stored.function_of(text)


def test_shapes_that_would_take_a_kernel_outside_its_array_are_refused():
    shape, axis, flag = ["shape_of", None, [0]], ["const", ["a", [-1]], []], ["const", ["b", 0], []]
    second_of_two_wholes = with_rows(shape, axis, flag, ["piece", 1, [0, 2, 3, 1, 1]])
    with pytest.raises(ValueError, match="shapes of a `piece` disagree"):
        loaded(second_of_two_wholes).run([np.ones(4)], backend="cpu")


def test_no_text_reaches_the_generated_code():
    data = data_of(ops.gelu)
    data["name"] = "MARK" + CODE
    for row in data["nodes"]:
        row[1] = "MARK" + CODE if row[1] == "tanh" else row[1]
    data["rules"][0]["gelu"]["doc"] = "MARK" + CODE
    function = loaded(data)
    for each in (function, function.gradient_for([True, False]).function):
        sources = [render.op_source([each.program], target, "") for target in ("cpu", "cuda")]
        assert "MARK" not in "".join([each.code.numpy_source(), *sources])
    assert function.run([np.array(9.0), "none"], backend="numpy") == [9]
