"""An exported library, from a C program under sanitizers: its results and its refusals."""

import dataclasses

import numpy as np
import pytest
from c_program import CUDA, Program, Request, Tensor
from export_flags import shapes_of

from opgen import ops

pytestmark = [pytest.mark.exhaustive]

_OPS = ["rms_norm", "dropout", "glu", "kv_cache_write", "topk_softmax"]
_SANITIZED = [
    "-DCMAKE_C_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all",
    "-DCMAKE_CXX_FLAGS=-fsanitize=address",
]
RNG = np.random.default_rng(0)
X, WEIGHT = RNG.standard_normal((2, 3, 20), np.float32), RNG.standard_normal(20, np.float32)


def norm(x=X, weight=WEIGHT, y=X, **changed):
    arrays = {"x": Tensor.of(x), "weight": Tensor.of(weight), "y": Tensor.like(y)}
    for name, fields in changed.items():
        name = name.removeprefix("of_")
        arrays[name] = fields and dataclasses.replace(arrays[name], **fields)
    return Request("rms_norm", [*arrays.values()], [1e-6])


def gradient(dy=X, dweight=WEIGHT):
    arrays = [*map(Tensor.of, (X, WEIGHT, dy)), *map(Tensor.like, (X, dweight))]
    return Request("rms_norm_grad", arrays, [1e-6])


def overlapping_outputs():
    request = gradient()
    request.arrays[4] = dataclasses.replace(request.arrays[3], shape=(20,), byte_offset=8)
    return request


def dropout(p):
    return Request("dropout", [Tensor.of(X), Tensor.like(X), Tensor.like(X > 0)], [p])


def top(k):
    like = np.zeros((2, 3, 4), np.float32)
    return Request("topk_softmax", [Tensor.of(X), *map(Tensor.like, (like, like.astype(int)))], [k])


BAD = [
    (norm(x=X.astype(np.float64)), "rms_norm: `x` must have dtype float32, not float64"),
    (norm(weight=WEIGHT.astype(np.int32)), "`weight` must have dtype float32, not int32"),
    (norm(y=X.astype(np.float16)), "`y` must have dtype float32, not float16"),
    (norm(of_x={"lanes": 4}), "`x` must have dtype float32, not one of code 2 with 32 bits and 4"),
    (norm(x=X[0]), "`x` must have 3 axes, not 2"),
    (norm(y=X[None]), "`y` must have 3 axes, not 4"),
    (norm(of_weight={"ndim": -1}), "`weight` must have 1 axis, not -1"),
    (norm(weight=WEIGHT[1:]), "`weight` has size 19 on axis 0, but D is 20 in `x`"),
    (norm(weight=WEIGHT[:1]), "`weight` has size 1 on axis 0, but D is 20 in `x`"),
    (norm(y=X[:1]), "`y` must have size 2 on axis 0, not 1"),
    (norm(of_x={"shape": (2, -3, 20)}), "`x` cannot have size -3 on axis 1"),
    (
        norm(of_x={"shape": (2**40, 2**40, 20)}),
        "too large (in `x` and the other arguments, B = 1099",
    ),
    (norm(of_x={"shape": (2**32, 2**27, 20)}), "too large"),
    (norm(of_x={"strides": (1, 2, 6)}), "`x` must be C-contiguous, but its stride on axis 2 is 6"),
    (norm(of_y={"strides": (0, 20, 1)}), "`y` must be C-contiguous"),
    (norm(of_weight={"byte_offset": 2}), "`weight` must be aligned to its elements' 4 bytes"),
    (norm(of_weight={"device": (CUDA, 0)}), "`weight` must be on the CPU"),
    (norm(of_y={"device": (CUDA, 0)}), "`y` must be on the CPU"),
    (norm(of_weight=None), "`weight` is NULL"),
    (norm(of_y=None), "`y` is NULL"),
    (norm(of_x={"memory": None}), "`x` has no data"),
    (norm(of_x={"shape": None, "ndim": 3}), "`x` has no shape"),
    (
        norm(of_y={"shape": None, "ndim": 3})._replace(only_shapes=True),
        "`y` needs a shape with room",
    ),
    (gradient(dy=X[:, :1]), "rms_norm_grad: `dy` must have size 3 on axis 1, not 1"),
    (gradient(dweight=WEIGHT[1:]), "`dweight` must have size 20 on axis 0, not 19"),
    (overlapping_outputs(), "`dweight` overlaps `dx`, another output"),
    (dropout(1.5), "dropout requires 0 <= p <= 1, but got p = 1.5"),
    (dropout(float("nan")), "dropout requires 0 <= p <= 1, but got p = nan"),
    (top(21), "k = 21"),
    (top(-(2**63)), f"k = {-(2**63)}"),
    (
        Request("glu", [Tensor.of(X[..., :19]), Tensor.like(X[..., :9])]),
        "axis -1 of shape (2, 3, 19) does not split into 2 equal pieces (x has shape (2, 3, 19)",
    ),
]


def check_refusals(program):
    for (request, message), outcome in zip(BAD, program.call([each for each, _ in BAD], threads=3)):
        assert outcome.status and message in outcome.message
        assert outcome.memories == [bytes((each and each.memory) or b"") for each in request.arrays]


def check_what_dlpack_allows(program):
    """Strides that are given, with any for an axis of size 1, and no data for no elements."""
    x, empty = X[:, :1].copy(), {"memory": None}
    requests = [
        norm(x, y=x, of_x={"strides": (20, 777, 1)}),
        norm(X[:0], y=X[:0], of_x=empty | {"strides": (0, 0, 0)}, of_y=empty),
    ]
    strided, nothing = program.call(requests)
    assert (strided.status, nothing.status) == (0, 0)
    expected = ops.rms_norm(x, WEIGHT, backend="numpy")
    np.testing.assert_allclose(np.frombuffer(strided.memories[2], "f4"), expected.ravel(), 1e-5)


def check_outputs_over_inputs(program):
    x = RNG.standard_normal((3, 500, 20), np.float32)
    requests = []
    for start in 0, 4, 80:  # the same memory, and two that would be written before they are read
        shared = Tensor.of(np.concatenate([x.ravel(), np.zeros(20, "f4")]))
        arrays = [dataclasses.replace(shared, shape=x.shape, byte_offset=n) for n in (0, start)]
        requests.append(Request("rms_norm", [arrays[0], Tensor.of(WEIGHT), arrays[1]], [1e-6]))
    cache, slots, values = (
        x[0].reshape(50, 10, 20),
        np.array([7, -1, 3]),
        x[1, :30].reshape(3, 10, 20),
    )
    held = Tensor.of(cache)
    requests.append(Request("kv_cache_write", [held, Tensor.of(slots), Tensor.of(values), held]))
    *norms, written = program.call(requests)
    for request, outcome in zip(requests, norms):
        found = np.frombuffer(outcome.memories[2], "f4", x.size, request.arrays[2].byte_offset)
        np.testing.assert_allclose(
            found, ops.rms_norm(x, WEIGHT, backend="numpy").ravel(), 1e-5, 1e-6
        )
    expected = cache.copy()
    expected[7], expected[3] = values[0], values[2]
    assert written.memories[3] == expected.tobytes()


def check_threads_change_no_bit(program):
    x = RNG.standard_normal((4, 500, 1000), np.float32)
    arrays = [*map(Tensor.of, (x, x[0, 0], x[::-1])), *map(Tensor.like, (x, x[0, 0]))]
    outcomes = program.call(
        [Request("rms_norm_grad", arrays, [1e-6], threads=n) for n in (1, 5, -1)]
    )
    assert all(each.status == 0 and each.memories == outcomes[0].memories for each in outcomes)


def test_a_c_program_under_sanitizers(tmp_path):
    """The checks share one build, which takes most of the time."""
    program = Program(tmp_path, _OPS, [flag for op in _OPS for flag in shapes_of(op)])
    program.build(*_SANITIZED, "-DOPGEN_INSTRUCTION_SETS=avx2")
    assert program.check_random_calls(["float32"], 40, large=2, threads=3) > 200
    check_refusals(program)
    check_what_dlpack_allows(program)
    check_outputs_over_inputs(program)
    check_threads_change_no_bit(program)
