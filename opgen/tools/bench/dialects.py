"""How NumPy, PyTorch and JAX spell the primitives. `xp` is the library's array module."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from opgen.ir import dtypes, numpy_math
from opgen.tools.bench.devices import installed


class Dialect(NamedTuple):
    templates: dict[str, str]  # a primitive that is missing is `xp.<its name>(...)`
    names: dict[str, Any]  # what the templates refer to
    constant: Callable[[Any, str], Any]  # a 0-d array of a value and a dtype
    dtype: Callable[[str], Any]


_SHARED = {
    "cube": "{0} * {0} * {0}",
    "astype": "{0}.astype({1})",
    "view": "{0}.view({1})",
    "sum": "xp.sum({0}, {1}, keepdims=True)",
    "max": "xp.amax({0}, {1}, keepdims=True)",
    "min": "xp.amin({0}, {1}, keepdims=True)",
    "transpose": "xp.transpose({0}, {1})",
    "arange": "xp.arange({0})",
}


def scipy_special() -> Any:
    """NumPy has no erf, and its users take SciPy's."""
    return import_module("scipy.special") if installed("scipy") else numpy_math


def _numpy(device: str) -> Dialect:
    templates = {
        "rsqrt": "1 / xp.sqrt({0})",
        "sigmoid": "1 / (1 + xp.exp(-{0}))",
        "sigmoid_slope": "0.5 / (1 + xp.cosh({0}))",
        "erf": "special.erf({0})",
        "erfc": "special.erfc({0})",
        "xlogy": "special.xlogy({0}, {1})",
        "uniform": "rng.random({0}, real)",
    }
    names = {"xp": np, "special": scipy_special(), "rng": np.random.default_rng(0)}
    return Dialect(_SHARED | templates, names, _numpy_constant, dtypes.to_numpy)


def _numpy_constant(value: Any, dtype: str) -> Any:
    return np.array(value).astype(dtypes.to_numpy(dtype))


def _torch(device: str) -> Dialect:
    import torch

    templates = {
        "astype": "{0}.to({1})",
        "transpose": "{0}.permute({1})",
        "rint": "xp.round({0})",
        "sigmoid_slope": "0.5 / (1 + xp.cosh({0}))",
        "arange": "xp.arange({0}, device=device)",
        "uniform": "xp.rand({0}, dtype=real, device=device)",
    }
    return Dialect(
        _SHARED | templates,
        {"xp": torch, "device": device},
        lambda value, dtype: torch.tensor(value, dtype=getattr(torch, dtype), device=device),
        lambda name: getattr(torch, name),
    )


def _jax(device: str) -> Dialect:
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
    }
    return Dialect(
        _SHARED | templates,
        {"xp": jax.numpy, "jax": jax},
        _numpy_constant,
        lambda name: jax.dtypes.canonicalize_dtype(dtypes.to_numpy(name)),
    )


DIALECTS = {"numpy": _numpy, "torch": _torch, "jax": _jax}
