"""Calls of one op in another."""

import numpy as np
import pytest
from language_support import close, floats, op, opdef, random, same, table

import opgen


@pytest.fixture
def load(tmp_path):
    """Writes the opdefs into one folder, and loads the first."""

    def load(**opdefs):
        for name, text in opdefs.items():
            (tmp_path / f"{name}.yaml").write_text(text)
        return opgen.load(tmp_path / f"{next(iter(opdefs))}.yaml")

    return load


def test_functions_come_first_then_the_folder_then_built_in_ops_then_late_functions(load):
    calls = (
        "a = exp(x)\nb = relu(x)\nc = relu6(x)\ne = square(x)\nf = power(x, 2)\ng = np.square(x)"
    )
    own = opdef("y = x + 100")
    function = load(top=opdef(calls, outputs="[a, b, c, e, f, g]"), exp=own, relu=own, square=own)
    close(function(7.0, backend="numpy"), [np.exp(7), 107, 6, 107, 49, 49])


def test_a_built_in_op_keeps_calling_built_in_ops(load):
    function = load(top=opdef("y = relu6(x)"), hardtanh=opdef("y = x + 100"))
    assert function(7.0, backend="numpy") == 6


def test_values_and_called_names_are_separate_namespaces(backend):
    function = op("relu = relu(cos)\ny = cos(cos) + relu + np.exp(np) + pi", "[cos, np, pi]")
    same(function(floats(0), 0, 5, backend=backend), [7])


def test_a_called_op_keeps_its_written_backward(backend, load):
    function = load(
        top=opdef("y = odd(x * 2, w) * 3", "[x, w]"),
        odd=opdef("y = a + b", "[a, b]", backward="da = dy * b\ndb = dy * a + b"),
    )
    x, w = random(4, 3), random(3)
    dx, dw = function.grad(x, w, np.ones((4, 3)), backend=backend)
    close(dx, np.broadcast_to(6 * w, x.shape))
    close(dw, 6 * x.sum(0) + w)


def test_a_called_op_that_saves_its_output_gets_that_output(backend, load):
    inner = opdef("y = x + 1", saves="[y]", backward="dx = dy * y")
    function = load(top=opdef("y = inner(inner(x))"), inner=inner)
    same(function.grad(floats(1, 2), 1, backend=backend), [6, 12])


def test_a_called_ops_require_holds_on_the_branch_taken():
    function = op("y = celu(x, a) if use else x", attrs="{a: {type: float}, use: {type: bool}}")
    assert function(2.0, 0, False, backend="numpy") == 2
    with pytest.raises(ValueError, match=r"op: celu requires alpha != 0, but got alpha = 0.0"):
        function(2.0, 0, True)


def test_a_choice_that_the_called_op_lacks_is_refused():
    function = op("y = gelu(x, how)", attrs="{how: {type: enum, choices: [tanh, fast]}}")
    close(function(1.0, "tanh", backend="numpy"), 0.8411919906082768)
    with pytest.raises(ValueError, match=r"gelu requires approximate in .*'fast'"):
        function(1.0, "fast")


def test_a_called_ops_declared_dtypes_round(backend, load):
    function = load(
        top=opdef("h, n = narrow(x)\ny = h * 3\nz = h\nm = n", outputs="[y, z, m]"),
        narrow=opdef("h = x\nn = x * 1000", outputs="{h: {dtype: float16}, n: {dtype: uint8}}"),
    )
    y, z, m = function(floats(0.7), backend=backend)
    assert (y.dtype, z.dtype, m.dtype) == ("float32", "float16", "uint8")
    same([y, m], [[np.float32(np.float16(0.7)) * 3], [255]])


def test_arguments_bind_as_in_python(backend):
    formulas = [
        "hardtanh(max_val=k, x=x)",
        "rms_norm(x, w, 0, axis=0)",
        "rms_norm(x, None, eps=0.0, axis=(0,))",
        "dropout(x, keep_prob=0.5, training=False, mode='downscale_in_infer')[0]",
        "relu(-3) + relu(k) + x",
    ]
    function = table(formulas, "{x: {}, w: {default: null}}", attrs="{k: {type: int}}")
    x = floats(-2, 2)
    for w, scaled in ((None, [-1, 1]), (floats(3, 4), [-3, 4])):
        results = function(x, w, k=1, backend=backend)
        close(results, [[-1, 1], scaled, [-1, 1], [-1, 1], [-1, 3]], 1e-6)


def test_an_op_without_a_gradient_can_be_called_under_stop_gradient(load):
    flat = opdef("y = x * x") + "backward: none\n"
    function = load(top=opdef("y = x * stop_gradient(flat(x))"), flat=flat)
    assert function.grad(3.0, 1.0, backend="numpy") == 9
    with pytest.raises(opgen.OpdefError, match="`flat` has no gradient"):
        load(top=opdef("y = x * flat(x)"))


def test_a_broken_neighbour_matters_only_if_it_is_called(load):
    assert load(top=opdef("y = relu(x)"), other="inputs: [")(2.0, backend="numpy") == 2
    with pytest.raises(opgen.OpdefError, match=r"other\.yaml:1:"):
        load(top=opdef("y = other(x)"))


def test_calling_a_name_that_two_neighbours_have_is_refused(load):
    twin = opdef("y = x", name="twin")
    with pytest.raises(opgen.OpdefError, match="two ops are named `twin`"):
        load(top=opdef("y = twin(x)"), a=twin, b=twin)
