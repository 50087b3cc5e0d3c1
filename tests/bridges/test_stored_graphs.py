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
from tests.language.indexing_cases import CASES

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


def number(value):
    return ["const", ["i", value], []]


# On an array of shape (4, 6). After these rows, node 1 is its shape, 2 its last axis, 3 to 5 the
# ints 0, 1 and 9, node 6 the shape (4, 9), and node 7 an int array of shape (4, 6).
START = [
    *(["shape_of", None, [0]], ["const", ["a", [-1]], []], number(0), number(1), number(9)),
    *(["sized", None, [1, 2, 5]], ["index", None, [1, 2]]),
]
MISFITS = {
    "a regrouping to more elements": [["join_shapes", None, [6, 1]], ["regroup", None, [0, 2, 8]]],
    "a regrouping of no axis": [["regroup", None, [0, 2, 1]]],
    "a regrouping of another array": [
        ["flattened", None, [6, 2]],
        ["regroup", None, [0, 2, 8]],
    ],
    "a slice that the source does not fill": [["embed", None, [0, 2, 3, 5, 4, 6]]],
    "a slice that the source overflows": [["embed", None, [0, 2, 3, 4, 4, 6]]],
    "a step of 0": [["slice", None, [0, 2, 3, 5, 3]]],
    "a distance for each element": [["shift", None, [0, 7, 2]]],
    "a distance that is no int": [["shift", None, [0, 0, 2]]],
    "an axis counted from the left": [["const", ["a", [1]], []], ["gather", None, [0, 7, 8]]],
    "an axis that is not there": [["const", ["a", [-3]], []], ["cummax", None, [0, 8]]],
    "a sum over such an axis": [["const", ["a", [-3]], []], ["reduce", "sum", [0, 8]]],
    "two axes for one": [["const", ["a", [-1, -2]], []], ["scatter", "add", [0, 7, 0, 8]]],
    "more updates than positions": [["broadcast", None, [4, 6]], ["scatter", "put", [0, 7, 8, 2]]],
    "a negative size": [number(-2), ["sized", None, [1, 2, 8]], ["index", None, [9, 2]]],
    "a size that overflows": [number(2**62), ["line", None, [8]], ["index", None, [9, 2]]],
    "more ranks than a chunk has elements": [
        *(["const", ["a", [0, 99]], []], ["window", 1, [1, 8]], ["broadcast", None, [0, 9]]),
        ["argtopk", None, [10, 2, 5]],
    ],
    "a chunk that would broadcast": [
        *(["const", ["a", [0, 1]], []], ["window", 1, [1, 8]], ["broadcast", None, [0, 9]]),
        *(["index", None, [6, 2]], ["add", None, [10, 11]]),
    ],
}


@pytest.mark.parametrize("name", MISFITS)
def test_rows_that_do_not_fit_their_operands_are_refused(name):
    """Also in a function derived from the stored one, as `vmap` runs without the stored one."""
    x, why = (
        np.arange(24.0).reshape(4, 6),
        "disagree|wrong kind|no array|no chunk|size 1|is 0|do not",
    )
    fitting = loaded(with_rows(*START, ["gather", None, [0, 7, 2]]))
    np.testing.assert_array_equal(fitting.run([x], backend="numpy")[0], x)
    with pytest.raises(ValueError, match=why):
        loaded(with_rows(*START, *MISFITS[name])).run([x], backend="cpu")
    with pytest.raises(ValueError, match=why):
        function = loaded(with_rows(*START, *MISFITS[name]))
        function.derived("same", lambda: function.graph).run([x], backend="cpu")


@pytest.mark.parametrize("name", CASES)
def test_indexing_and_its_gradient_can_be_stored(name):
    case = CASES[name]
    arrays, op = case.arguments(), case.op()
    function, forward = loaded(data_of(op)), op_of(op)[0].forward
    (y,) = function.run(arrays, backend="numpy")
    np.testing.assert_allclose(y, case.expected(*arrays), rtol=1e-12, atol=1e-13)
    gradient = forward.gradient_for([each.dtype.kind == "f" for each in arrays])
    with stored.reading(stored.text_of(gradient.function)) as data:
        both = loaded(data), gradient.function
    arguments = gradient.arguments(forward, arrays, [y], [y])
    np.testing.assert_equal(*(each.run(arguments, backend="numpy") for each in both))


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
