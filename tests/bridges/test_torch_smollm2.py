"""The example and the benchmark of SmolLM2, on a tiny random model of the same architecture."""

import copy

import pytest

pytestmark = pytest.mark.peers
torch = pytest.importorskip("torch")


@pytest.fixture
def smollm2(monkeypatch):
    pytest.importorskip("transformers")
    from examples import smollm2

    tiny = {"vocab_size": 50, "hidden_size": 36, "intermediate_size": 20, "num_hidden_layers": 2}
    monkeypatch.setattr(smollm2, "CONFIG", smollm2.CONFIG | tiny | {"initializer_range": 0.3})
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")
    torch.manual_seed(0)
    return smollm2


def test_it_trains_and_generates_as_the_stock_model_does(smollm2):
    stock, tokens = smollm2.load("cpu", random=True), torch.randint(3, 50, (2, 9))
    model = smollm2.swapped(copy.deepcopy(stock))
    with torch.profiler.profile() as profile:
        model(tokens, labels=tokens)
    names = " ".join(event.name for event in profile.events())
    assert all(name in names for name in ("rms_norm", "swiglu", "rope", "cross_entropy"))
    assert not any(name in names for name in ("aten::rsqrt", "aten::silu", "aten::log_softmax"))
    assert max(smollm2.differences(model, stock, tokens)) < 1e-5

    def results(model, optimizer):
        optimizer = optimizer(model.parameters(), lr=0.01, eps=1e-4)
        losses = [smollm2.train_step(model, optimizer, tokens) for _ in range(3)]
        mask = (torch.arange(9) >= torch.tensor([[0], [3]])).long()
        labels = tokens.masked_fill(mask == 0, -100)
        losses.append(model(tokens, mask, labels=labels, num_items_in_batch=20).loss)
        return losses, model.generate(tokens, attention_mask=mask, max_new_tokens=5)

    torch.testing.assert_close(results(model, smollm2.AdamW), results(stock, torch.optim.AdamW))
    assert model.bfloat16()(tokens, labels=tokens).loss.dtype == torch.float32


def test_the_benchmark_runs_and_refuses_a_wrong_model(smollm2, monkeypatch):
    from benchmarks import smollm2 as benchmark
    from opgen.tools.bench.devices import Host

    monkeypatch.setattr(benchmark, "NEW_TOKENS", 2)
    arguments = smollm2.load("cpu", random=True), Host.__new__(Host), 1, (2, 4)
    arguments[1].threads = 1
    rows = benchmark.table(*arguments).data["timings"].values()
    assert [row["limit"] > 0 for row in rows] == [True] * 3
    monkeypatch.setattr(smollm2.ops, "rope", lambda x, cos, sin: x)
    with pytest.raises(SystemExit, match="the loss differs"):
        benchmark.table(*arguments)
