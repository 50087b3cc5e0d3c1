"""What a site becomes in XLA's program: a custom call, or for a slow back end a callback."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from opgen.bridges.jax import handler, plans
from opgen.bridges.jax.sites import Site
from opgen.errors import BackendUnavailable
from opgen.ir import dtypes
from opgen.plan.call import to_word
from opgen.runtime import backends


def _custom_call(ctx: Any, operands: Sequence[Any], site: Site, target: str) -> Any:
    custom, scratch = plans.planned(plans.custom_call(site), target)
    text = custom.text()
    if target == "cpu":
        handler.prepare(custom, text)
    taken = [site.operands.index(at) for at in custom.taken]
    results = list(ctx.avals_out)
    if scratch:
        results.append(jax.core.ShapedArray((scratch,), np.uint8))
    own = ctx.replace(avals_in=[ctx.avals_in[at] for at in taken], avals_out=results)
    present = [at for at, each in enumerate(site.outputs) if each]
    aliases = {custom.taken.index(at): present.index(output) for at, output in custom.aliases}
    rule: Any = jax.ffi.ffi_lowering(handler.TARGET, operand_output_aliases=aliases)
    made = rule(
        own, *(operands[at] for at in taken), call=text, numbers=np.int64(len(custom.numbers))
    )
    return list(made)[: len(ctx.avals_out)]


def on_cuda(ctx: Any, *operands: Any, site: Site) -> Any:
    """The handler loads the kernels at the first run, when it knows the GPU."""
    backends.choose(site.function.name, site.backend.named, on_device=True)
    handler.load()
    return _custom_call(ctx, operands, site, "cuda")


def on_cpu(ctx: Any, *operands: Any, site: Site) -> Any:
    if site.backend.on_host in ("cuda", "cuda-sim"):
        backends.probe(site.backend.on_host)  # A callback could not raise BackendUnavailable.
    if site.backend.on_host not in (None, "cpu"):
        return through_python(ctx, *operands, site=site)
    try:
        return _custom_call(ctx, operands, site, "cpu")
    except BackendUnavailable:
        if site.backend.on_host:
            raise
        return through_python(ctx, *operands, site=site)  # which warns, and uses NumPy


def _word(number: np.ndarray[Any, Any]) -> int:
    return int(number[0]) << 32 | int(number[1]) if number.ndim else to_word(number.item())


def through_python(ctx: Any, *operands: Any, site: Site) -> Any:
    """An ordinary call on NumPy arrays, from inside the program."""
    custom = plans.custom_call(site)._replace(taken=site.operands)

    def run(*arrays: Any) -> list[Any]:
        given = site.filled(map(np.asarray, arrays))
        return custom.run(given, [_word(given[at]) for at in custom.numbers], site.backend.on_host)

    types = [jax.ShapeDtypeStruct(o.shape, dtypes.to_numpy(o.dtype)) for o in site.outputs if o]
    return mlir.lower_fun(lambda *arrays: jax.pure_callback(run, types, *arrays))(ctx, *operands)
