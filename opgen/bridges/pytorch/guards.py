"""Makes code that torch.compile has compiled follow what a fused function closes over."""

from __future__ import annotations

import secrets
import warnings
from typing import Any

import torch

from opgen.bridges.pytorch import private
from opgen.bridges.pytorch.shapes import example
from opgen.errors import TraceWarning


def guard_compiled_code(fused: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Does nothing unless Dynamo is adding this call to a graph."""
    node = private.current_node()
    translator = getattr(private.dynamo_thread, "current_tx", None)
    if node is None or translator is None:
        return
    with private.no_modes():
        examples = private.tree_map_only(torch.Tensor, _example, (args, kwargs))
    holds = fused.assumptions(args, kwargs, examples)
    if isinstance(holds, str):
        _give_up(translator, f"{fused!r} is traced on every call, because {holds}")
        return

    def install(builder: Any, guard: Any) -> None:
        reason = [f"what {fused!r} closes over is unchanged"]
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), reason, guard.user_stack)

    private.install_guard(private.global_state().make_guard(install))
    # AOTAutograd's cache goes by the graph's text, which would be the same after a change.
    private.rename_node(node, f"{node.name}_{secrets.token_hex(6)}")


def _example(fake: torch.Tensor) -> torch.Tensor:
    """A real tensor of the present sizes, which takes the memory of one element."""
    one = torch.zeros((), dtype=fake.dtype, device=fake.device, requires_grad=fake.requires_grad)
    return one.expand([example(size) for size in fake.shape])


def _give_up(translator: Any, problem: str) -> None:
    """Leaves the call out of the graph, or where that is not allowed, warns."""
    if not translator.one_graph and not translator.error_on_graph_break:
        private.graph_break(gb_type="opgen", context="", explanation=problem, hints=[])
    frame = translator.output.current_tx.frame_summary()
    message = (
        f"{problem}, but compiled code keeps one trace; fuse it with frozen=True to accept that"
    )
    warnings.warn_explicit(message, TraceWarning, frame.filename, frame.lineno)
