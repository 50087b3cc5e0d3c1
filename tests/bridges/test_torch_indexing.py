"""Lookups, scatters, slices, regrouping, scans and ranks on tensors, eager and compiled."""

import io
import itertools

import numpy as np
import pytest
from torch_compiling import agree, close, compiled, fresh_compiler, randn, torch  # noqa: F401

import opgen
from opgen import ops
from opgen.ir import resizing
from opgen.runtime import keeper, stored
from tests.language.indexing_cases import CASES, HIGHEST, LOWEST, case

pytestmark = [
    pytest.mark.peers,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore::FutureWarning"),
]


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    monkeypatch.setenv("OPGEN_BACKEND", "numpy")


def of_x(formula):
    return case(formula, x=()).op()


@pytest.mark.parametrize("name", CASES)
def test_values_derivatives_and_batches(name, monkeypatch):
    """Every statistic is kept."""
    monkeypatch.setattr(keeper, "FEWEST_ELEMENTS", 1)
    monkeypatch.setattr(keeper, "SHARE", 1)
    example = CASES[name]
    op, samples = example.op(), [example.arguments(seed=seed) for seed in (0, 1)]
    expected = torch.tensor(np.stack([example.expected(*each) for each in samples]))
    tensors = [torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in samples[0]]
    close(op(*tensors), expected[0])
    assert op(*(each.to("meta") for each in tensors)).shape == expected[0].shape
    close(torch.vmap(op)(*(torch.tensor(np.stack(each)) for each in zip(*samples))), expected)
    assert torch.autograd.gradcheck(op, tensors, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(op, tensors, fast_mode=True)


def test_the_gradient_reads_the_forwards_top_k():
    x = randn(32, 64)
    y = of_x("softmax(gather(x, argtopk(x, 2, -1), -1))")(x)
    (kept,) = (each for each in y.grad_fn.saved_tensors if each.dtype is torch.int64)
    close(kept, x.topk(2).indices)
    agree(lambda x: y, lambda x: x.topk(2).values.softmax(-1), x)


def test_a_maximum_that_is_looked_up_and_then_searched_for_is_not_kept():
    op = case("where(x[i] == max(x, -1)[i], x[i] ** 2, 0)", x=(), i=((), 0, 1)).op()
    y = op(randn(32, 64), torch.tensor([3, 1]))
    assert [each.shape for each in y.grad_fn.saved_tensors] == [(32, 64), (2,)]


def test_the_formula_for_a_slices_length_is_pythons():
    bounds = [LOWEST, *range(-6, 7), HIGHEST]
    sizes = resizing.RESIZED["sliced"]((1,), (-1,)).sizes
    for length, start, stop, step in itertools.product(range(6), bounds, bounds, (-3, -1, 1, 2)):
        assert sizes(min, length, start, stop, step) == [len(range(length)[start:stop:step])]


def test_one_graph_serves_all_sizes():
    """The first call's `x[:9]` takes all that there is."""
    op = opgen.loads("""
        inputs: [x]
        outputs: [a, b, c, d, e, f, g]
        forward: |
          a = x[:, 1:] - x[:, :-1]
          b = x[:9, ::-2]
          c = unflatten(x, 1, (-1, 2))
          d = flatten(c * 2, 1) + x
          e = flatten(x, 0)[: size(x) // 2 + 1]
          f = gather(x, argtopk(x, 3, 0), 0)
          g = arange(2 * size(x, 0) - 1)
    """)

    def theirs(x):
        halved, top = x.flatten()[: x.numel() // 2 + 1], x.topk(3, 0).values
        pairs, line = x.unflatten(1, (-1, 2)), torch.arange(2 * len(x) - 1)
        return x.diff(), x[:9].flip(1)[:, ::2], pairs, 3 * x, halved, top, line

    def flat(f):  # which fails if a size in the graph is not the true one
        return lambda x: torch.cat([each.reshape(each.numel()) for each in f(x)])

    ours, graphs = compiled(flat(op))
    for shape in ((5, 8), (7, 12), (13, 6)):
        agree(ours, flat(theirs), randn(*shape))
    assert len(graphs) == 1


def test_a_computed_size_that_may_broadcast_is_guarded():
    op = case("x[1:] + w", x=(), w=()).op()
    ours, _ = compiled(lambda x, w: torch.ones(op(x, w).shape))
    for sizes in ((5, 4), (2, 6), (4, 1), (2, 1)):
        x, w = map(torch.ones, sizes)
        assert ours(x, w).shape == (x[1:] + w).shape


def test_an_int_that_gives_a_size_stays_symbolic():
    op = opgen.loads("{inputs: [x], outputs: [y], attrs: {n: {type: int}}, forward: 'y = x[:n]'}")
    ours, graphs = compiled(lambda x, n: op(x, n).view(-1, 1).expand(-1, 2).flatten())
    for n in (3, 5, 20):
        agree(ours, lambda x, n: x[:n].repeat_interleave(2), randn(8), n)
    assert len(graphs) == 1


def test_tensors_without_data_have_the_kernels_strides():
    op, x = of_x("x[:, 1:] * 2"), torch.randn(6, 4).t()
    assert op(x.to("meta")).stride() == op(x, backend="cpu").stride() == (1, 4)


def cache_arguments(*shape):
    return torch.randn(*shape, 11, 3), torch.tensor([7, -1, 2, 2**40]), torch.randn(4, 3)


def written(cache, slots, values):
    return cache.index_copy(0, slots[::2], values[::2])


def write(cache, slots, values):
    return ops.kv_cache_write(cache, slots, values, out=cache, backend="cpu")


def test_a_cache_is_written_in_place():
    for _ in range(2):  # a repeated call goes another way
        (cache, *others), (second, *_) = cache_arguments(), cache_arguments()
        expected, version = written(cache, *others), cache._version
        assert write(cache, *others) is cache and cache._version > version
        close(cache, expected)
        caches, expected = [cache, second], [expected, written(second, *others)]
        ops.kv_cache_write.each(caches, *others, out=caches, backend="cpu")
        close(caches, expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_writes_a_cache_in_place(dynamic):
    """With symbolic sizes, the second layer's offset is a symbol too, and that one is copied."""

    def step(layers, slots, values):
        write(layers[1], slots, values), write(layers[0], slots, values)

    layers, *others = cache_arguments(2)
    expected = torch.stack([written(layer, *others) for layer in layers])
    function = torch.compile(step, fullgraph=True, dynamic=dynamic)
    function(layers.clone(), *others)
    with torch.profiler.profile() as profile:
        function(layers, *others)
    close(layers, expected)
    names = [event.name for event in profile.events()]
    assert names.count("opgen::write") >= 1 and ("opgen::call" in names) == dynamic


def test_a_traced_write_checks_out_and_returns_the_other_results():
    op = opgen.loads("""
        inputs: {cache: {}, i: {dtype: int}, v: {}}
        outputs: [new, old]
        forward: |
          new = scatter(cache, i[:, None], v, 0, unique=True)
          old = gather(cache, i[:, None], 0, fill=0)
    """)
    cache, slots, values = cache_arguments()
    before = cache.clone()
    new, old = compiled(lambda c, *rest: op(c, *rest, out=(c, None)))[0](cache, slots, values)
    assert new is cache
    close((new, old[::2]), (written(before, slots, values), before[slots[::2]]))
    cache, slots, values = (each.to("meta") for each in (cache, slots, values))
    with pytest.raises(ValueError, match="`out` must match"):
        op(cache, slots, values, out=(values, None))


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(11, 3))

    def forward(self, slots, values):
        write(self.cache, slots, values)
        return ops.cumsum(ops.embedding(slots.clamp(0, 10), self.cache), 0)


@pytest.mark.parametrize("functional", [False, True])
def test_an_exported_program_writes_its_cache(functional):
    _, slots, values = cache_arguments()
    tokens, file = {0: torch.export.Dim("tokens")}, io.BytesIO()
    program = torch.export.export(Decoder(), (slots, values), dynamic_shapes=(tokens, tokens))
    torch.export.save(program.run_decompositions() if functional else program, file)
    stored._functions.clear()
    module, cache = torch.export.load(io.BytesIO(file.getvalue())).module(), torch.zeros(11, 3)
    for slots in (torch.tensor([3, -1, 0, -1]), torch.tensor([5, -1])):
        values = torch.randn(len(slots), 3)
        cache = written(cache, slots, values)
        close(module(slots, values), cache[slots.clamp(0, 10)].cumsum(0))
