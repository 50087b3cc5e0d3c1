"""Gradients that read the forward's row statistics, in each kind of kernel, against float64."""

import gpu_references
import pytest
from gpu_references import arguments, assert_close, normal, wide

import opgen
from opgen import ops

pytestmark = pytest.mark.gpu


def expected_of(name, inputs, dy):
    return getattr(gpu_references, name)(*wide(*inputs))[1](*wide(dy))


def test_vjp(library):
    inputs = arguments("softmax", (37, 260))
    for _ in range(2):
        y, pull = opgen.vjp(ops.softmax, *map(library.put, inputs))
        dy = normal(y.shape, seed=9)
        assert_close(library.get(*pull(library.put(dy))), *expected_of("softmax", inputs, dy))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2112, 1024), "bfloat16"), ((4, 50257), "float32"), ((130, 40000), "float16")],
)
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "cross_entropy"])
def test_autograd(open_library, name, shape, dtype):
    library, inputs = open_library("torch"), arguments(name, shape, dtype)
    given = [library.put(each) for each in inputs]
    leaves = [each.requires_grad_() for each in given if each.is_floating_point()]
    dy = normal(() if name == "cross_entropy" else shape, dtype, 9)
    expected = expected_of(name, inputs, dy)
    for _ in range(2):
        y = getattr(ops, name)(*given)
        assert len(y.grad_fn.saved_tensors) > len(given)
        found = library.module.autograd.grad(y, leaves, library.put(dy))
        for each, wanted in zip(found, expected, strict=True):
            assert_close(library.get(each), wanted, dtype)
