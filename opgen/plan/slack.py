"""Finds the calls that may be less precise where their results end up in 16-bit floats.

Such a call is *loose*. Its relative error must reach the outputs with a known, small *gain*, as it
does through products and choices. A sum that may cancel, a comparison, a cast or a reduction has
no such bound.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from opgen.ir.node import Node
from opgen.ir.signs import same_sign
from opgen.ir.structural import unwrap
from opgen.plan.tails import WHOLE, Tail

# Those that have a ROUGH form, as plain calls and as those of `tails.py`.
_FUNCTIONS = ("exp", "sigmoid", "sigmoid_slope")
_TAILS = (
    *(*_FUNCTIONS, "gelu_sigmoid", "gelu_sigmoid_slope", "softplus", "tanh_softplus"),
    *("erfc", "twice_normal_cdf", "gaussian", *WHOLE),
)
# The relative error that they may leave in a result. Rounding to float16 leaves 2.4e-4 of one ULP.
MOST_ERROR, _ERROR_OF_ONE = 2e-4, 4e-5
_GAINS = {
    **dict.fromkeys(("multiply", "divide", "negative", "abs", "sqrt", "rsqrt"), 1),
    **dict.fromkeys(("where", "select", "maximum", "minimum", "clip"), 1),
    "square": 2,
    "cube": 3,
}

Operands = Callable[[Node], Sequence[Node]]


def _gain(node: Node, operands: Sequence[Node]) -> float:
    if node.op == "add" and same_sign(*operands):
        return 1
    return _GAINS.get(node.op, math.inf)


def loose_calls(
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    operands: Operands,
    tails: Mapping[Node, Tail],
) -> set[Node]:
    """`nodes` come after their operands."""
    gains: dict[Node, float] = defaultdict(float, dict.fromkeys(map(unwrap, outputs), 1))
    by_argument: dict[Node, list[Node]] = defaultdict(list)
    for node in reversed(nodes):
        if not gains[node]:
            continue
        tail = tails.get(node)
        taken = [tail.argument] if tail else operands(node)
        if tail or node.op in _FUNCTIONS:
            argument = unwrap(taken[0].args[0]) if taken[0].op == "negative" else taken[0]
            by_argument[node if tail and tail.function == "gelu_slope" else argument].append(node)
        if tail and tail.function not in _TAILS:
            gains[node] = math.inf
        for operand in taken:
            gains[operand] += gains[node] * (math.inf if tail else _gain(node, taken))
    # Functions of one argument share their exponential, unless they differ in precision.
    # A whole slope has none to share.
    groups = [calls for calls in by_argument.values() if all(gains[n] < math.inf for n in calls)]
    found = {node for calls in groups for node in calls}
    return found if sum(gains[node] for node in found) <= MOST_ERROR / _ERROR_OF_ONE else set()
