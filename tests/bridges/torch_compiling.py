"""What the tests of compiled code share."""

import pytest

torch = pytest.importorskip("torch")
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


def compiled(function, backend="aot_eager"):
    """The function compiled for any size, and the list of graphs that it takes to run it."""
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    return torch.compile(function, fullgraph=True, dynamic=True, backend=counting), graphs


def agree(ours, theirs, *arguments):
    """In value and in every gradient."""
    leaves = [each for each in arguments if getattr(each, "requires_grad", False)]
    found, expected = ours(*arguments), theirs(*arguments)
    close(found, expected)
    cotangent = torch.randn_like(expected)
    close(*(torch.autograd.grad(each, leaves, cotangent) for each in (found, expected)))
