"""Short ways to write an opdef in a test, and references that share no code with opgen."""

import textwrap

import numpy as np

import opgen
from opgen.runtime.op import op_of


def block(key, text):
    return f"{key}: |\n{textwrap.indent(textwrap.dedent(text).strip(), '  ')}\n"


def opdef(forward, inputs="[x]", outputs="[y]", backward=None, **keys):
    keys = {"inputs": inputs, "outputs": outputs, **keys}
    text = "".join(f"{key}: {value}\n" for key, value in keys.items()) + block("forward", forward)
    return text + (block("backward", backward) if backward else "")


def op(*args, **keys):
    return opgen.loads(opdef(*args, **keys))


def table(formulas, inputs="[x]", **keys):
    """One op with an output for each formula, so that they share one compiled kernel."""
    names = [f"y{at}" for at in range(len(formulas))]
    forward = "\n".join(f"{name} = {formula}" for name, formula in zip(names, formulas))
    return op(forward, inputs, f"[{', '.join(names)}]", **keys)


def columns(formulas):
    """Like `table`, but each formula's `x` is an input of its own, with its own gradient."""
    names = [f"x{at}" for at in range(len(formulas))]
    forward = "\n".join(f"x = x{at}\ny{at} = {formula}" for at, formula in enumerate(formulas))
    return op(forward, f"[{', '.join(names)}]", f"[{', '.join(names).replace('x', 'y')}]")


def rows(formulas):
    """Applies each formula to its own row of x, which compiles faster than `columns`."""
    lines = [f"y = where(index(x, 0) == {at}, {formula}, y)" for at, formula in enumerate(formulas)]
    return op("\n".join(["y = nan", *lines]))


def floats(*values):
    return np.array(values, np.float32)


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def same(actual, expected, label=""):
    """Equal in shape and in every value, NaN included."""
    assert np.shape(actual) == np.shape(expected), label
    np.testing.assert_array_equal(actual, expected, err_msg=label)


def close(actual, expected, rtol=1e-12, atol=0, label=""):
    assert np.shape(actual) == np.shape(expected), label
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol, atol, err_msg=label)


def finite_differences(function, arrays, step=1e-6):
    """The gradients of a scalar function of float64 arrays."""
    found = []
    for at, array in enumerate(arrays):
        gradient = np.empty(array.shape)
        for index in np.ndindex(array.shape):
            ends = []
            for offset in (step, -step):
                moved = array.copy()
                moved[index] += offset
                ends.append(function(*arrays[:at], moved, *arrays[at + 1 :]))
            gradient[index] = (ends[0] - ends[1]) / (2 * step)
        found.append(gradient)
    return found


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def function_of(public):
    """What the runtime calls for an op or its gradient."""
    owner, direction = op_of(public)
    return getattr(owner, direction)
