"""Ops under `jax.jit`, beside the same function in JAX's own operations."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import opgen
from benchmarks import common
from opgen import ops
from opgen.tools.bench import report
from opgen.tools.bench.cases import random_array
from opgen.tools.bench.timing import race

_ROW = 1024
Pair = tuple[Callable[..., Any], Callable[..., Any]]


def pairs() -> dict[str, Pair]:
    """opgen's function and JAX's. Each takes an array, a row of weights and a key."""
    import jax
    import jax.numpy as jnp

    def norm(x: Any, w: Any) -> Any:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * w

    def backward(f: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, w, _: jax.vjp(f, x, w)[1](x)

    def drop(x: Any, _: Any, key: Any) -> Any:
        return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)

    block = opgen.fuse(lambda x, w: ops.rms_norm(ops.silu(x + w), w))
    return {
        "relu": (lambda x, *_: ops.relu(x), lambda x, *_: jax.nn.relu(x)),
        "gelu": (lambda x, *_: ops.gelu(x), lambda x, *_: jax.nn.gelu(x, approximate=False)),
        "softmax": (lambda x, *_: ops.softmax(x), lambda x, *_: jax.nn.softmax(x)),
        "rms_norm": (lambda x, w, _: ops.rms_norm(x, w), lambda x, w, _: norm(x, w)),
        "rms_norm under `vmap`": (
            lambda x, w, _: jax.vmap(ops.rms_norm, (0, None))(x, w),
            lambda x, w, _: jax.vmap(norm, (0, None))(x, w),
        ),
        "rms_norm's gradient": (backward(ops.rms_norm), backward(norm)),
        "dropout, with a key": (lambda x, _, key: ops.dropout(x, 0.1, seed=key)[0], drop),
        "fused bias, silu and norm": (
            lambda x, w, _: block(x, w),
            lambda x, w, _: norm(jax.nn.silu(x + w), w),
        ),
    }


def _wait(f: Callable[..., Any], *arguments: Any) -> None:
    found = f(*arguments)
    (found[0] if type(found) is tuple else found).block_until_ready()


def measure(options: argparse.Namespace) -> common.Table:
    device = common.host(options)
    import jax

    rows, data = [], []
    for size in options.sizes:
        width = min(_ROW, max(size // 4, 1))
        x = jax.device_put(random_array((size // width, width), "float32"))
        arguments = x, x[0], jax.random.PRNGKey(0)
        for name, pair in pairs().items():
            calls = {
                who: partial(_wait, jax.jit(f), *arguments)
                for who, f in zip(("opgen", "jax"), pair)
            }
            for call in [*calls.values()] * 2:
                call()
            ours, theirs = race(calls, max(options.rounds, 1)).values()
            times = map(report.timing_text, (ours, theirs))
            ratio = report.ratio_text(ours.median / theirs.median)
            rows.append([name, report.size_text(size), *times, ratio])
            data.append({"case": name, "size": size, "opgen": ours.median, "jax": theirs.median})
    markdown = report.table(["Under `jit`", "Elements", "opgen", "JAX", "opgen over JAX"], rows)
    return common.Table(f"## JAX\n\n{markdown}", {"machine": device.describe(), "timings": data})


def parser() -> argparse.ArgumentParser:
    return common.parser(__doc__, sizes="64,256K,16M")


if __name__ == "__main__":
    given = parser().parse_args()
    common.publish(given, measure(given))
