"""Exported programs, AOTInductor's packages and PyTorch's disk caches, in a second process."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import opgen
from opgen import ops

torch = pytest.importorskip("torch")
import torch_artifacts as artifacts  # noqa: E402

import opgen.torch  # noqa: E402

pytestmark = [
    pytest.mark.peers,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning"),
]


def test_artifacts_load_and_caches_hit_in_a_second_process(tmp_path):
    slope = 3 + random.SystemRandom().random()  # a formula that no cache has seen
    assert artifacts.cache_hits(slope)[0] == 0
    for name, strict in (("strict", True), ("plain", False)):
        program = artifacts.export(artifacts.Model(), strict)
        torch.export.save(program, tmp_path / f"{name}.pt2")
    artifacts.check(program.module())
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(tmp_path / "compiled.pt2"),
        inductor_configs={"aot_inductor.compile_wrapper_opt_level": "O0"},
    )
    environment = os.environ | {"PYTHONPATH": str(Path(opgen.__file__).parents[1])}
    # The caches' keys hold the number of threads, which an earlier test may have set.
    threads = str(torch.get_num_threads())
    command = [sys.executable, artifacts.__file__, tmp_path, repr(slope), threads]
    subprocess.run(command, env=environment, check=True, timeout=600)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace(":1:", ":2:"), "has format 2.*upgrade opgen"),
        (lambda text: text[:-8], "cannot read the stored graph"),
    ],
)
@pytest.mark.parametrize("operand", [0, 1])
def test_a_damaged_or_newer_program_gets_a_clear_error(edit, message, operand):
    module = torch.export.load(artifacts.FROZEN).module()
    node = next(node for node in module.graph.nodes if "opgen" in str(node.target))
    node.update_arg(operand, edit(node.args[operand]))
    module.recompile()
    with pytest.raises(ValueError, match=message):
        module(torch.ones(3, 8))


def test_what_a_cuda_graph_would_replay_is_kept_out_of_it():
    from torch.fx.experimental.proxy_tensor import make_fx

    def unsafe(f, *operands):
        nodes = make_fx(f, tracing_mode="fake")(*operands).graph.nodes
        calls = [node.target for node in nodes if "opgen" in str(node.target)]
        return [torch.Tag.cudagraph_unsafe in call.tags for call in calls]

    def both_ways(op):
        return lambda x: torch.autograd.grad(op(x).sum(), x)

    x = torch.ones(4, requires_grad=True)
    redrawn = opgen.loads("{inputs: [x], outputs: [y], forward: y = x * uniform()}")
    assert unsafe(both_ways(ops.gelu), x) == [False, False]
    assert unsafe(both_ways(redrawn), x) == [True, True]
    assert unsafe(lambda x, alpha: ops.elu(x, alpha=alpha), x, torch.tensor(0.5)) == [True]
