"""The cheaper exp is taken just where its argument cannot be positive."""

import re

import numpy as np
import pytest

import opgen

NEVER_POSITIVE = ["x - max(x, -1)", "-abs(x)", "-(x * x) / 3", "-0.25 * x**2", "minimum(x, 0)"]
OTHERS = ["x - max(-x, -1)", "x - min(x, -1)", "max(x, -1) - x", "abs(x) / -2 * -3"]
OTHERS += ["minimum(x, 99)", "-abs(x) * x", "-abs(x) * -abs(x)", "-abs(x) / (0 * x)"]


def test_the_value_is_right_and_the_choice_is_made_by_form():
    formulas = [*NEVER_POSITIVE, *OTHERS]
    names = [f"y{at}" for at in range(len(formulas))]
    # A short formula of an input would be computed twofold, and go to another function.
    formulas = [re.sub(r"\bx\b", "(x * sign(x)**2)", text) for text in formulas]
    forward = "".join(f"\n  {name} = exp({text})" for name, text in zip(names, formulas))
    op = opgen.loads(f"inputs: [x]\noutputs: {names}\nforward: |{forward}\nbackward: none")
    x = np.float32([[-60, -9, -0.5, 0, 0.5, 9, 80], [1, 2, 3, np.inf, 5, 6, np.nan]])
    for found, expected in zip(op(x, backend="cpu"), op(x, backend="numpy")):
        assert found == pytest.approx(expected, rel=1e-6, abs=1e-44, nan_ok=True)
    source = opgen.show(op, x, target="cpu")
    chosen = [f"{name} = exp_nonpositive(" in source for name in names]
    assert chosen == [True] * len(NEVER_POSITIVE) + [False] * len(OTHERS)
