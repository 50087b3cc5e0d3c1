"""How NumPy, PyTorch and JAX spell the primitives. `xp` is the library's array module."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import dtypes, numpy_math
from opgen.tools.bench.devices import installed
from opgen.tools.bench.peers import Peer


class Dialect(NamedTuple):
    templates: dict[str, str]  # a primitive that is missing is `xp.<its name>(...)`
    names: dict[str, Any]  # what the templates refer to
    constant: Callable[[Any, str], Any]  # a 0-d array of a value and a dtype
    dtype: Callable[[str], Any]
    helpers: dict[str, str]  # the source of the functions that templates call
    loops: bool = True  # A compiler would unroll a loop of Python's.


_SHARED = {
    "cube": "{0} * {0} * {0}",
    "astype": "{0}.astype({1})",
    "view": "{0}.view({1})",
    "sum": "xp.sum({0}, {1}, keepdims=True)",
    "max": "xp.amax({0}, {1}, keepdims=True)",
    "min": "xp.amin({0}, {1}, keepdims=True)",
    "transpose": "xp.transpose({0}, {1})",
    "arange": "xp.arange({0})",
    "argmax": "xp.argmax({0}, {1}, keepdims=True)",
    "argmin": "xp.argmin({0}, {1}, keepdims=True)",
    "pad": "xp.pad({0}, {1})",
    "embed": "embed({0}, {1}, xp.s_[{2}])",
    "take_along_axis": "xp.take_along_axis({0}, {1}, {2})",
    "argtopk": "argtopk({0}, {1}, {2})",
    "recur_steps": "recur_steps({0}, {1}, {2})",
    "recur_doubling": "recur_doubling({0}, {1}, {2})",
}


def _helpers(*texts: str) -> dict[str, str]:
    sources = (source for text in texts for source in text.strip().split("\n\n"))
    return {source.split()[1].partition("(")[0]: source + "\n" for source in sources}


_DOUBLING = """
def recur_doubling(a, h, axis):
    a, h, span = xp.moveaxis(a, axis, 0), xp.moveaxis(h, axis, 0), 1
    while span < len(h):
        h = xp.concatenate([h[:span], a[span:] * h[:-span] + h[span:]])
        a = xp.concatenate([a[:span], a[span:] * a[:-span]])
        span *= 2
    return xp.moveaxis(h, 0, axis)
"""
_NUMPY_HELPERS = """
def embed(x, shape, key):
    result = xp.zeros(shape, x.dtype)
    result[key] = x
    return result

def put_at(base, key, values):
    result = base.copy()
    result[key] = values
    return result

def add_at(base, key, values):
    result = base.copy()
    xp.add.at(result, key, values)
    return result

def argtopk(x, k, axis):
    chosen = xp.take(xp.argpartition(-x, k - 1, axis), range(k), axis)
    order = xp.argsort(-xp.take_along_axis(x, chosen, axis), axis)
    return xp.take_along_axis(chosen, order, axis)

def recur_steps(a, b, axis):
    a, h = xp.ascontiguousarray(xp.moveaxis(a, axis, 0)), xp.moveaxis(b, axis, 0).copy()
    for t in range(1, len(h)):
        h[t] += a[t] * h[t - 1]
    return xp.moveaxis(h, 0, axis)
"""
_TORCH_HELPERS = """
def embed(x, shape, key):
    result = x.new_zeros(shape)
    result[key] = x
    return result

def recur_steps(a, b, axis):
    a, h = a.movedim(axis, 0).contiguous(), b.movedim(axis, 0)
    h = h.clone(memory_format=xp.contiguous_format)
    steps = h.unbind()
    for factor, before, step in zip(a[1:], steps, steps[1:]):
        step.addcmul_(factor, before)
    return h.movedim(0, axis)
"""
_JAX_HELPERS = """
def argtopk(x, k, axis):
    return xp.moveaxis(jax.lax.top_k(xp.moveaxis(x, axis, -1), k)[1], -1, axis)

def recur_steps(a, b, axis):
    def step(h, pair):
        h = pair[0] * h + pair[1]
        return h, h
    a, b = xp.moveaxis(a, axis, 0), xp.moveaxis(b, axis, 0)
    return xp.moveaxis(jax.lax.scan(step, xp.zeros_like(b[0]), (a, b))[1], 0, axis)
"""


def scipy_special() -> Any:
    """NumPy has no erf, and its users take SciPy's."""
    return import_module("scipy.special") if installed("scipy") else numpy_math


def _numpy(peer: Peer) -> Dialect:
    templates = {
        "rsqrt": "1 / xp.sqrt({0})",
        "sigmoid": "1 / (1 + xp.exp(-{0}))",
        "sigmoid_slope": "0.5 / (1 + xp.cosh({0}))",
        "erf": "special.erf({0})",
        "erfc": "special.erfc({0})",
        "xlogy": "special.xlogy({0}, {1})",
        "uniform": "rng.random({0}, real)",
        "cummax": "xp.maximum.accumulate({0}, {1})",
        **{f"{how}_at": f"{how}_at({{0}}, {{1}}, {{2}})" for how in ("add", "put")},
        **{f"{how}_rows": f"{how}_at({{0}}, xp.s_[{{4}}{{1}}], {{2}})" for how in ("add", "put")},
    }
    names = {"xp": np, "special": scipy_special(), "rng": np.random.default_rng(0)}
    helpers = _helpers(_DOUBLING, _NUMPY_HELPERS)
    return Dialect(_SHARED | templates, names, _numpy_constant, dtypes.to_numpy, helpers)


def _numpy_constant(value: Any, dtype: str) -> Any:
    return np.array(value).astype(dtypes.to_numpy(dtype))


def _torch(peer: Peer) -> Dialect:
    import torch

    device = peer.device
    templates = {
        "astype": "{0}.to({1})",
        "transpose": "{0}.permute({1})",
        "rint": "xp.round({0})",
        "sigmoid_slope": "0.5 / (1 + xp.cosh({0}))",
        "arange": "xp.arange({0}, device=device)",
        "uniform": "xp.rand({0}, dtype=real, device=device)",
        "pad": "xp.nn.functional.pad({0}, {2})",
        "embed": "embed({0}, {1}, np.s_[{2}])",
        "take": "{0}.index_select({2}, {1})",
        "take_along_axis": "xp.gather({0}.expand({3}), {2}, {1}.expand({4}))",
        "add_rows": "{0}.index_add({3}, {1}, {2})",
        "put_rows": "{0}.index_copy({3}, {1}, {2})",
        "add_along": "{0}.scatter_add({3}, {1}, {2})",
        "put_along": "{0}.scatter({3}, {1}, {2})",
        "add_at": "{0}.index_put({1}, {2}, accumulate=True)",
        "put_at": "{0}.index_put({1}, {2})",
        "argtopk": "xp.topk({0}, {1}, {2}).indices",
        "cummax": "xp.cummax({0}, {1}).values",
    }
    return Dialect(
        _SHARED | templates,
        {"xp": torch, "np": np, "device": device},
        lambda value, dtype: torch.tensor(value, dtype=getattr(torch, dtype), device=device),
        lambda name: getattr(torch, name),
        _helpers(_DOUBLING, _TORCH_HELPERS),
        loops=peer.name != "compile",
    )


def _jax(peer: Peer) -> Dialect:
    import jax
    import jax.scipy.special

    templates = {
        "rsqrt": "jax.lax.rsqrt({0})",
        "sigmoid": "jax.nn.sigmoid({0})",
        "sigmoid_slope": "0.5 / (1 + xp.cosh({0}))",
        "erf": "jax.lax.erf({0})",
        "erfc": "jax.lax.erfc({0})",
        "xlogy": "jax.scipy.special.xlogy({0}, {1})",
        "uniform": "jax.random.uniform(jax.random.fold_in(key, {1}), {0}, real)",
        "embed": "xp.zeros({1}, {0}.dtype).at[{2}].set({0})",
        "take": "xp.take({0}, {1}, {2}, mode='clip')",
        "take_along_axis": "xp.take_along_axis({0}, {1}, {2}, mode='promise_in_bounds')",
        "add_rows": "{0}.at[{4}{1}].add({2})",
        "put_rows": "{0}.at[{4}{1}].set({2})",
        "add_at": "{0}.at[{1}].add({2})",
        "put_at": "{0}.at[{1}].set({2})",
        "cummax": "jax.lax.cummax({0}, {1})",
    }
    return Dialect(
        _SHARED | templates,
        {"xp": jax.numpy, "jax": jax},
        _numpy_constant,
        lambda name: jax.dtypes.canonicalize_dtype(dtypes.to_numpy(name)),
        _helpers(_DOUBLING, _JAX_HELPERS),
    )


DIALECTS = {"numpy": _numpy, "torch": _torch, "jax": _jax}
