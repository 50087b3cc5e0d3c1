"""Fit the approximations of the CPU back end and write templates/cpu/polynomials.h.

Usage: python scripts/fit_polynomials.py

Each fit is a weighted minimax approximation, found by Lawson's reweighted least squares. The
coefficients are rounded one at a time, and the rest refitted to make up for each rounding.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpmath import mp

Number = Any  # mpmath has no type annotations.

HEADER = Path(__file__).resolve().parents[1] / "templates" / "cpu" / "polynomials.h"
PRECISION = {32: 24, 64: 53}
NODES_PER_COEFFICIENT = 10

mp.dps = 70


@dataclass(frozen=True)
class Fit:
    """`target` on [low, high] as a polynomial, or as one over a monic polynomial.

    `weight` turns an error of the approximation into the relative error of the final result.
    """

    name: str
    formula: str
    target: Callable[[Number], Number]
    weight: Callable[[Number], Number]
    low: Number
    high: Number
    degree: int
    denominator_degree: int = 0


def fits(bits: int) -> Iterator[Fit]:
    """The approximations for one width of float."""

    def pick(single: Any, double: Any) -> Any:
        return single if bits == 32 else double

    # The margins cover a quotient that rounds to the wrong side of a half.
    half_ln2 = mp.ln2 / 2 * mp.mpf("1.0005")
    quarter_pi = mp.pi / 4 * mp.mpf("1.01")
    largest_ratio = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1) * mp.mpf("1.0001")

    yield Fit(
        "EXP",
        "exp(r) = 1 + r P(r)",
        lambda r: mp.expm1(r) / r,
        lambda r: r / mp.exp(r),
        -half_ln2,
        half_ln2,
        pick(4, 10),
    )
    yield Fit(
        "EXPM1",
        "expm1(r) = r + r^2 P(r)",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        -half_ln2,
        half_ln2,
        pick(4, 9),
    )
    yield Fit(
        "COTH",
        "r coth(r) = 1 + z P(z), z = r^2",
        lambda z: (mp.sqrt(z) * mp.coth(mp.sqrt(z)) - 1) / z,
        lambda z: z,
        0,
        (half_ln2 / 2) ** 2,
        pick(1, 4),
    )
    yield Fit(
        "LOG",
        "2 atanh(s) = 2 s + s z P(z), z = s^2",
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z,
        lambda z: z / 2,
        0,
        largest_ratio**2,
        pick(2, 6),
    )
    yield Fit(
        "LONG_LOG",
        "2 atanh(s) = 2 s + s z (2/3 + z P(z)), z = s^2",
        lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
        lambda z: z**2 / 2,
        0,
        largest_ratio**2,
        pick(2, 6),
    )
    yield Fit(
        "SIN",
        "sin(r) = r + r z P(z), z = r^2",
        lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.sinc(mp.sqrt(z)),
        0,
        quarter_pi**2,
        pick(2, 5),
    )
    yield Fit(
        "COS",
        "cos(r) = 1 + z P(z), z = r^2",
        lambda z: (mp.cos(mp.sqrt(z)) - 1) / z,
        lambda z: z / mp.cos(mp.sqrt(z)),
        0,
        quarter_pi**2,
        pick(3, 6),
    )
    yield Fit(
        "COT",
        "r cot(r) = 1 + z P(z), z = r^2",
        lambda z: (mp.sqrt(z) * mp.cot(mp.sqrt(z)) - 1) / z,
        lambda z: z * mp.tan(mp.sqrt(z)) / mp.sqrt(z),
        0,
        quarter_pi**2,
        pick(3, 8),
    )
    yield Fit(
        "ASIN",
        "asin(r) = r + r z P(z), z = r^2",
        lambda z: (mp.asin(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / mp.asin(mp.sqrt(z)),
        0,
        0.25,
        pick(4, 11),
    )
    yield Fit(
        "ATAN",
        "atan(r) = r + r z P(z), z = r^2",
        lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / mp.atan(mp.sqrt(z)),
        0,
        1,
        pick(7, 18),
    )
    yield Fit(
        "ERF",
        "erf(a) = -expm1(-a - a P(a) / Q(a))",
        lambda a: -mp.log(mp.erfc(a)) / a - 1,
        lambda a: a * mp.erfc(a) / mp.erf(a),
        0,
        pick(4, 6),
        pick(4, 9),
        pick(3, 8),
    )
    root_pi = rounded(mp.sqrt(mp.pi), bits)
    yield Fit(
        "ERFC",
        "erfc(a) = exp(-a^2) / (1 + a (ROOT_PI - P(a) / Q(a)))",
        lambda a: root_pi - (1 / scaled_erfc(a) - 1) / a,
        lambda a: a * scaled_erfc(a),
        0,
        pick(10.1, 27.3),
        pick(3, 9),
        pick(4, 10),
    )
    root_half_pi = rounded(mp.sqrt(mp.pi / 2), bits)
    yield Fit(
        "NORMAL",
        "erfc(a / sqrt(2)) = exp(-a^2 / 2) / (1 + a (ROOT_HALF_PI - P(a) / Q(a)))",
        lambda a: root_half_pi - (1 / scaled_erfc(a / mp.sqrt(2)) - 1) / a,
        lambda a: a * scaled_erfc(a / mp.sqrt(2)),
        0,
        pick(14.3, 38.6),
        pick(3, 9),
        pick(4, 10),
    )
    yield Fit(
        "ROUGH_EXP2",
        "2^f = 1 + f P(f)",
        lambda f: mp.expm1(f * mp.ln2) / f,
        lambda f: f / 2**f,
        0,
        1,
        3,
    )
    yield Fit(
        "ROUGH_NORMAL",
        "erfc(a / sqrt(2)) = exp(-a^2 / 2) P(a) / Q(a)",
        lambda a: scaled_erfc(a / mp.sqrt(2)),
        lambda a: 1 / scaled_erfc(a / mp.sqrt(2)),
        0,
        14.3,
        2,
        3,
    )


def normal_pieces() -> Iterator[Fit]:
    """Piece n % 32 is for the x at which 1.5 x rounds to n."""
    for n in [*range(9), *range(-23, 0)]:
        yield Fit(
            "PIECES",
            "log2(erfc(-x / sqrt(2))) = P(x), on each of 32 pieces",
            lambda x: mp.log(mp.erfc(-x / mp.sqrt(2)), 2),
            lambda x: mp.ln2,
            (n - 0.5) / 1.5,
            (n + 0.5) / 1.5,
            3,
        )


def scaled_erfc(a: Number) -> Number:
    return mp.erfc(a) * mp.exp(a * a)


def rounded(value: Number, bits: int) -> Number:
    with mp.workprec(PRECISION[bits]):
        return +value


def least_squares(columns: list[list[Number]], right: list[Number]) -> list[Number]:
    gram = mp.matrix([[mp.fdot(a, b) for b in columns] for a in columns])
    return list(mp.lu_solve(gram, [mp.fdot(a, right) for a in columns]))


def solve(fit: Fit, bits: int) -> tuple[list[Number], list[Number], Number]:
    """The numerator and denominator, constant terms first, and the largest weighted error."""
    split = fit.degree + 1
    unknowns = split + fit.denominator_degree
    count = 2 * (NODES_PER_COEFFICIENT * unknowns // 2)  # Even, so that no node is 0.
    middle, radius = mp.mpf(fit.high + fit.low) / 2, mp.mpf(fit.high - fit.low) / 2
    nodes = [middle + radius * mp.cospi(mp.mpf(2 * i + 1) / (2 * count)) for i in range(count)]
    targets = [fit.target(x) for x in nodes]
    weights = [abs(fit.weight(x)) for x in nodes]

    # P - target Q = 0 is linear in the coefficients; dividing by the last Q restores its scale.
    columns = [[x**power for x in nodes] for power in range(split)]
    for power in range(fit.denominator_degree):
        columns.append([-y * x**power for x, y in zip(nodes, targets)])
    right = [y * x**fit.denominator_degree for x, y in zip(nodes, targets)]
    denominators = [mp.one] * count
    emphasis = [mp.one] * count

    fixed: list[Number] = []
    while len(fixed) < unknowns:
        for step in range(3 if fixed else 30):
            scales = [w * mp.sqrt(e) / abs(q) for w, e, q in zip(weights, emphasis, denominators)]
            free = least_squares(
                [[s * c for s, c in zip(scales, column)] for column in columns[len(fixed) :]],
                [s * r for s, r in zip(scales, right)],
            )
            numerator, denominator = (fixed + free)[:split], [*(fixed + free)[split:], mp.one]
            denominators = [mp.polyval(denominator[::-1], x) for x in nodes]
            if not fixed and step >= 4:
                errors = weighted_errors(numerator, denominator, nodes, targets, weights)
                total = mp.fdot(emphasis, errors)
                emphasis = [e * error / total for e, error in zip(emphasis, errors)]
        right = [r - rounded(free[0], bits) * c for r, c in zip(right, columns[len(fixed)])]
        fixed.append(rounded(free[0], bits))

    numerator, denominator = fixed[:split], [*fixed[split:], mp.one]
    errors = weighted_errors(numerator, denominator, nodes, targets, weights)
    return numerator, denominator, max(errors)


def weighted_errors(
    numerator: list[Number],
    denominator: list[Number],
    nodes: list[Number],
    targets: list[Number],
    weights: list[Number],
) -> list[Number]:
    return [
        w * abs(mp.polyval(numerator[::-1], x) / mp.polyval(denominator[::-1], x) - y)
        for x, y, w in zip(nodes, targets, weights)
    ]


def pieces(value: Number, precisions: list[int]) -> list[Number]:
    """Numbers with that many significant bits each, whose sum approaches `value`."""
    result: list[Number] = []
    for precision in precisions:
        rest = value - mp.fsum(result)
        with mp.workprec(precision):
            result.append(+rest)
    return result


def array(name: str, values: list[Number], bits: int) -> str:
    literals = [f"{float(v):.8e}f" if bits == 32 else f"{float(v):.16e}" for v in values]
    text = f"constexpr Scalar {name}[] = {{{', '.join(literals)}}};"
    return textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False)


def section(bits: int) -> Iterator[str]:
    precision = PRECISION[bits]
    exponent_bits = bits - precision
    yield "// Constants as sums. LN2[0] is short, so that its product with any exponent is exact."
    yield array("LN2", pieces(mp.ln2, [precision - exponent_bits, precision]), bits)
    yield array("HALF_PI", pieces(mp.pi / 2, [precision] * 3), bits)
    yield array("TWO_THIRDS", pieces(mp.mpf(2) / 3, [precision] * 2), bits)
    scale, offset = mp.sqrt(8 / mp.pi) * mp.mpf("0.044715"), 1 / mp.mpf("0.044715")
    yield "// The cubic of gelu's tanh form is SCALE x (x^2 + OFFSET). OFFSET[0] is short, so that"
    yield "// it is exactly subtracted from that sum. LN2 is in units of SCALE."
    yield array("GELU_SCALE", [scale], bits)
    yield array("GELU_OFFSET", pieces(offset, [precision - 5, precision]), bits)
    yield array("GELU_LN2", pieces(mp.ln2 / scale, [precision - exponent_bits, precision]), bits)
    for fit in fits(bits):
        numerator, denominator, error = solve(fit, bits)
        yield f"// {fit.formula}; relative error {float(error):.1e}."
        yield array(f"{fit.name}_P", numerator, bits)
        if fit.denominator_degree:
            yield array(f"{fit.name}_Q", denominator, bits)
    if bits == 32:
        parts = list(normal_pieces())
        cubics, _, errors = zip(*(solve(fit, bits) for fit in parts))
        yield f"// {parts[0].formula}; relative error {float(max(errors)):.1e}."
        for power, values in enumerate(zip(*cubics)):
            yield array(f"PIECES_{power}", list(values), bits)


def main() -> None:
    lines = [
        "// Generated by scripts/fit_polynomials.py. Do not edit.",
        "// Coefficients start with the constant term.",
        "#ifndef OPGEN_POLYNOMIALS_H",
        "#define OPGEN_POLYNOMIALS_H",
        "",
        '#include "vector.h"',
        "",
        "namespace opgen::detail {",
        "",
        "#if OPGEN_REAL_BITS == 32",
        *section(32),
        "#else",
        *section(64),
        "#endif",
        "",
        "}  // namespace opgen::detail",
        "",
        "#endif",
    ]
    HEADER.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
