"""The examples of Mamba's scan and of the chunked loss, against plain PyTorch."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.peers


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_the_selective_scan_agrees_with_a_loop():
    assert example("selective_scan")["main"](channels=5, states=4, time=70) < 1e-5


@pytest.mark.parametrize("ignored", [slice(0), slice(3, 14), slice(None)])
@pytest.mark.parametrize("chunk", [1, 8, 100])
def test_the_chunked_loss_and_its_gradients(chunk, ignored, monkeypatch):
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    chunked = example("linear_cross_entropy")["linear_cross_entropy"]
    torch.manual_seed(0)
    x, weight = (torch.randn(n, 6, dtype=float, requires_grad=True) for n in (21, 50))
    target = torch.randint(50, (21,))
    target[ignored] = -100
    ours = chunked(x.view(3, 7, 6), weight, target.view(3, 7), chunk, label_smoothing=0.1)
    theirs = torch.nn.functional.cross_entropy(x @ weight.T, target, label_smoothing=0.1)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(3 * y, (x, weight)) for y in (ours, theirs)))


def test_the_chunked_loss_never_allocates_more_than_a_chunk_of_logits(capsys):
    names = example("linear_cross_entropy")
    x, weight = (torch.randn(n, 4, requires_grad=True) for n in (512, 1000))
    with torch.profiler.profile(profile_memory=True) as profile:
        names["linear_cross_entropy"](x, weight, torch.randint(1000, (512,)), 32).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 32 * 1000 * 4
    names["main"](tokens=100, words=300, chunk=32)
    errors = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()[:3]]
    assert all(error < 1e-5 for error in errors)
