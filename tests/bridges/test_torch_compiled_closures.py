"""Under torch.compile, fused functions follow what they close over."""

import array
import gc
import weakref

import numpy as np
import pytest
from torch_compiling import agree, compiled, fresh_compiler, randn  # noqa: F401 (a fixture)

import opgen
from opgen import ops, to_torch

torch = pytest.importorskip("torch")
F = torch.nn.functional
close = torch.testing.assert_close
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]


class Scaled(torch.nn.Module):
    def __init__(self, frozen=False):
        super().__init__()
        self.table = np.ones(2, np.float32)
        self.operator = opgen.fuse(self.scale, frozen=frozen)

    def scale(self, x):
        return x * self.table * (2 if self.training else -1)

    def forward(self, x):
        return self.operator(x)


@pytest.mark.parametrize(
    ("backend", "frozen"), [("aot_eager", False), ("aot_eager", True), ("inductor", False)]
)
def test_compiled_code_follows_what_a_function_closes_over(backend, frozen):
    module, x = Scaled(frozen), torch.ones(2)
    function, graphs = compiled(module, backend)
    for training in (True, False, True, False):
        close(function.train(training)(x), x * (2 if training or frozen else -1))
    assert len(graphs) == (1 if frozen else 2)
    module.table += 1
    close(function(x), x * (4 if frozen else -2))


def test_a_function_that_cannot_be_watched_is_a_graph_break_or_warns():
    scale, x = array.array("d", [0]), torch.ones(2)
    op = to_torch(opgen.fuse(lambda x: x * scale[0]))
    function = torch.compile(lambda x: op(x) + 1, backend="aot_eager")
    for value in (2.0, 5.0):
        scale[0] = value
        close(function(x), x * value + 1)
    with pytest.warns(opgen.TraceWarning, match="of type array") as given:
        compiled(lambda x: op(x))[0](x)
    assert [each.filename for each in given if each.category is opgen.TraceWarning] == [__file__]


class Gated(torch.nn.Module):
    negate = opgen.loads("{inputs: [x], outputs: [y], forward: y = -x}")

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4))
        self.register_buffer("shift", torch.randn(4))
        self.closure = opgen.fuse(lambda x: {"y": x * (1 + self.weight), "nothing": None})

    @opgen.fuse
    def method(self, x):
        return F.silu(x) * self.weight + self.shift

    def forward(self, x):
        return self.method(self.closure(x)["y"]) + self.negate(self.weight)

    def plain(self, x):
        return F.silu(x * (1 + self.weight)) * self.weight + self.shift - self.weight


def test_closed_over_parameters_are_followed_and_get_gradients():
    module = Gated()
    function, graphs = compiled(lambda x, _: module(x))
    for rows in (2, 3, 5):
        agree(function, lambda x, _: module.plain(x), randn(rows, 4), module.weight)
        with torch.no_grad():
            module.weight += 1
        module.shift = torch.randn(4)
    assert len(graphs) == 1
    module.weight = torch.nn.Parameter(torch.randn(4))
    module.shift = torch.randn(1)
    agree(function, lambda x, _: module.plain(x), randn(3, 4), module.weight)


SCALE = 1.0


@pytest.mark.parametrize("place", ["attribute", "new", "buffer", "item", "array", "cell", "global"])
def test_an_assignment_in_compiled_code_reaches_the_fused_function(place):
    module, state, cell = torch.nn.Module(), {"scale": 1.0}, 1.0
    module.scale = 1.0
    module.register_buffer("kept", torch.ones(()))
    table = np.ones(2, np.float32)

    @opgen.fuse
    def fused(x):
        x = x * module.scale * module.kept * getattr(module, "new", 1.0)
        return x * state["scale"] * table * cell * SCALE

    def assigning(x, value):
        nonlocal cell
        global SCALE
        if place == "attribute":
            module.scale = value
        elif place == "new":
            module.new = value
        elif place == "array":
            table[:] = value
        elif place == "buffer":
            module.kept = torch.full((), value)
        elif place == "item":
            state["scale"] = value
        elif place == "cell":
            cell = value
        else:
            SCALE = value
        return fused(x)

    function = torch.compile(assigning, backend="eager", dynamic=False)
    for value in (2.0, 1.0):
        close(function(torch.ones(2), value), torch.full((2,), value))


def test_transforms_made_in_compiled_code_do_not_exhaust_the_recompilations():
    def step(x):
        return opgen.grad(lambda x: x.sin())(x * 2) + opgen.jvp(ops.tanh, (x,), (x,))[0]

    function, x = torch.compile(step, backend="eager"), torch.randn(3)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for _ in range(12):
            close(function(x), (2 * x).cos() + x.tanh())


def test_an_op_with_no_gradient_raises_only_when_one_reaches_it():
    op = opgen.loads("{inputs: [x], outputs: [y], forward: y = 3 * x, backward: none}")
    x = randn(3)
    y = torch.compile(lambda x: op(x) + 1, backend="aot_eager")(x)
    close(y, 3 * x + 1)
    with pytest.raises(TypeError, match="has no gradient"):
        y.sum().backward()


def test_compiled_code_does_not_keep_a_model_alive():
    module = Scaled()
    module.table = torch.nn.Parameter(torch.ones(2))
    torch.compile(module, fullgraph=True, backend="eager")(torch.ones(2))
    alive = weakref.ref(module.table)
    del module
    gc.collect()
    gc.collect()  # the first has only made Dynamo drop the code
    assert alive() is None


@pytest.mark.parametrize("read_first", [False, True])
def test_a_closed_over_tensor_that_was_also_an_argument_stays_apart(read_first):
    start = torch.full((2,), 2.0)
    fused = opgen.fuse(lambda x: x * start)

    def step(x, state):
        return state + fused(x) if read_first else fused(x) + state

    function = compiled(step, "eager")[0]
    for state in (start, start + 5):
        close(function(torch.ones(2), state), 2 + state)


class Fused(torch.nn.Linear):
    @opgen.fuse
    def forward(self, x):
        return x * self.bias


def test_a_module_whose_forward_is_fused_compiles_and_exports():
    module, x = Fused(2, 2), randn(2)
    function = compiled(module)[0]
    agree(lambda x, _: function(x), torch.mul, x, module.bias)
    close(torch.export.export(module, (x,)).module()(x), x * module.bias)


def test_a_list_of_objects_is_a_graph_break():
    fused, layers = opgen.fuse(lambda x, layers: x * layers[0].bias), []
    function = torch.compile(lambda x: fused(x, layers), backend="eager")
    for _ in range(2):
        layers[:] = [Fused(2, 2)]
        close(function(torch.ones(2)), layers[0].bias)


def test_functional_call_reaches_the_fused_function():
    module = Fused(2, 2)

    def step(x, bias):
        return torch.func.functional_call(module, {"bias": bias}, (x,))

    function = torch.compile(step, backend="eager")
    for _ in range(2):
        agree(function, torch.mul, randn(2), randn(2))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: opgen.fuse(ops.relu)(x), "call opgen.fuse outside"),
        (lambda x: to_torch(Gated.negate)(x), "call opgen.to_torch outside"),
        (lambda x: opgen.jvp(ops.relu, (x,), (x,)), "use torch.func.jvp"),
        (lambda x: opgen.vjp(ops.relu, x)[0], "use torch.func.vjp"),
    ],
)
def test_what_cannot_be_in_a_full_graph_names_the_cause(step, message):
    with pytest.raises(Exception, match=message):
        compiled(step)[0](torch.ones(2))
