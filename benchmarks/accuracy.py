"""The float32 errors of each activation and its gradient, beside PyTorch's and JAX's."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks import activations, common
from benchmarks.activations import Activation, Array, Exact, flat, ulps
from opgen.tools.bench import report
from opgen.tools.bench.devices import installed


def _composed(activation: Activation, find: Callable[[str], Any]) -> Callable[..., Any]:
    """The op as a user of a peer writes it, given how to `find` the peer's own functions."""
    op, attrs = activation

    def halves(x: Array) -> tuple[Array, Array]:
        return x[: len(x) // 2], x[len(x) // 2 :]

    forms: dict[str, Callable[..., Any]] = {
        "bias_gelu": lambda x, bias: find("gelu")(x + bias, approximate="none"),
        "geglu": lambda gate, up: find("gelu")(gate, approximate="none") * up,
        "gelu": lambda x: find("gelu")(x, approximate=attrs.get("approximate", "none")),
        "silu_and_mul": lambda x: find("silu")(halves(x)[0]) * halves(x)[1],
        "swiglu": lambda gate, up: find("silu")(gate) * up,
    }
    return forms.get(op) or partial(find(op), **attrs)


def _torch(activation: Activation, arrays: Sequence[Array]) -> tuple[Array, Array]:
    import torch

    own = {"log_sigmoid": torch.nn.functional.logsigmoid, "logit": torch.logit}
    f = _composed(activation, lambda name: own.get(name) or getattr(torch.nn.functional, name))
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    y = f(*tensors)
    return flat(y.detach().numpy()), flat(
        [g.numpy() for g in torch.autograd.grad(y.sum(), tensors)]
    )


def _jax(activation: Activation, arrays: Sequence[Array]) -> tuple[Array, Array]:
    import jax
    import jax.numpy as jnp

    own: dict[str, Callable[..., Any]] = {
        "gelu": lambda x, approximate: jax.nn.gelu(x, approximate == "tanh"),
        "hardshrink": lambda x: jnp.where(abs(x) <= 0.5, 0, x),
        "hardsigmoid": jax.nn.hard_sigmoid,
        "hardswish": jax.nn.hard_swish,
        "hardtanh": jax.nn.hard_tanh,
        "logit": jax.scipy.special.logit,
        "prelu": lambda x, weight: jnp.where(x > 0, x, weight * x),
        "softplus": lambda x, beta=1: jax.nn.softplus(beta * x) / beta,
        "softshrink": lambda x: x - jnp.clip(x, -0.5, 0.5),
        "softsign": jax.nn.soft_sign,
        "tanhshrink": lambda x: x - jnp.tanh(x),
    }
    f = _composed(activation, lambda name: own.get(name) or getattr(jax.nn, name))
    gradient = jax.grad(lambda *each: f(*each).sum(), range(len(arrays)))
    return flat(np.asarray(jax.jit(f)(*arrays))), flat(jax.jit(gradient)(*arrays))


_PEERS = {"torch": ("PyTorch", _torch), "jax": ("JAX", _jax)}


def _errors(value: Array, gradient: Array, exact: Exact) -> dict[str, list[float]]:
    """The 99.9th percentile and the worst. JAX flushes subnormal results, so none is counted."""
    found = {}
    for name, errors, size in (
        ("value", ulps(value, exact.value), abs(exact.value)),
        ("gradient", ulps(gradient, exact.gradient, exact.terms), exact.terms),
    ):
        counted = errors[(size == 0) | (size >= np.finfo(np.float32).tiny)]
        found[name] = [activations.percentile(counted), float(counted.max())]
    return found


def _text(error: float) -> str:
    if math.isinf(error):
        return "NaN"
    return f"{error:.1f}" if error < 100 else f"{error:.0f}" if error < 1e4 else f"{error:.0e}"


def measure(options: argparse.Namespace) -> common.Table:
    machine = common.host(options).describe()
    names = [name for name in _PEERS if installed(name)] if options.peers is None else options.peers
    peers = dict(_PEERS[name] for name in names)
    x, figures = activations.sweep(options.points), {}
    for each in activations.ACTIVATIONS:
        if options.ops is None or each.op in options.ops:
            arrays = activations.arguments(each.op, x)
            exact = activations.exact(each, arrays)
            found = {"opgen": _errors(*activations.run_opgen(each, arrays, options.backend))}
            for name, run in peers.items():
                y, gradient = run(each, arrays)
                wanted = activations.given_output(exact, y) if each.op == "sigmoid" else exact
                found[name] = _errors(y, gradient, wanted)
            figures[str(each)] = found
    columns = [(name, part) for part in ("value", "gradient") for name in ("opgen", *peers)]
    rows = [
        [label, *(" / ".join(map(_text, found[name][part])) for name, part in columns)]
        for label, found in figures.items()
    ]
    table = report.table(
        ["Activation", *(f"{part.title()}: {name}" for name, part in columns)], rows
    )
    heading = "## Accuracy\n\nErrors in ULP of float32: the 99.9th percentile / the worst."
    return common.Table(f"{heading}\n\n{table}", {"machine": machine, "errors": figures})


def parser() -> argparse.ArgumentParser:
    found = common.add_subsets(common.parser(__doc__))
    found.add_argument("--points", type=int, default=100_000, help="of each sign, in each range")
    found.add_argument("--backend", default="cpu")
    return found


if __name__ == "__main__":
    arguments = parser().parse_args()
    common.publish(arguments, measure(arguments))
