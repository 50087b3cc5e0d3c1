"""`op.each` on tensors, and the optimizer that is built on it."""

import copy

import pytest

from opgen import ops

pytestmark = pytest.mark.peers
torch = pytest.importorskip("torch")
F = torch.nn.functional


def tensors(*shapes, dtype=None):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def test_results_versions_and_attributes(backend):
    xs = [*tensors((3, 4), (), (0,)), *tensors((5, 6), dtype=torch.bfloat16)]
    xs[0], alpha = xs[0].T, torch.tensor(0.5)
    for _ in range(2):
        alpha += 1
        expected = [F.elu(x, alpha.item()) for x in xs]
        torch.testing.assert_close(ops.elu.each(xs, alpha, backend=backend), expected)
        versions = [x._version + 1 for x in xs]
        found = ops.elu.each(xs, alpha, out=xs, backend=backend)
        torch.testing.assert_close(xs, expected)
        assert all(y is x for y, x in zip(found, xs)) and [x._version for x in xs] == versions


def test_a_bad_item_leaves_the_others_and_the_generator_untouched(backend):
    xs = tensors(8, 8, 8)
    with torch.inference_mode():
        inferred = torch.ones(8)
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    ops.dropout.each(xs, out=([x.clone() for x in xs], None), backend=backend)
    ops.dropout.each(ys := tensors(8, 8), out=(ys, None), backend=backend)
    state = torch.get_rng_state()
    learnt, elsewhere = torch.ones(8, requires_grad=True), torch.ones(8, device="meta")
    for bad in (
        torch.ones(7),
        torch.ones(8).double(),
        xs[0][:],
        inferred,
        freed,
        learnt,
        elsewhere,
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            ops.dropout.each(xs, out=([*xs[:2], bad], None), backend=backend)
        assert torch.equal(torch.stack(xs), torch.stack(tensors(8, 8, 8)))
        assert [x._version for x in xs] == [0, 0, 0]
        assert bad is elsewhere or torch.equal(torch.get_rng_state(), state)


def test_it_never_detaches_in_silence():
    xs = [x.requires_grad_() for x in tensors(3, 3)]
    with torch.no_grad():
        assert not any(y.requires_grad for y in ops.relu.each(xs))
    ops.relu(xs[0])
    dual = torch.func.jvp, lambda x: ops.relu.each([x]), (xs[0].detach(),), (xs[1].detach(),)
    for call, *arguments in [
        (ops.relu.each, xs),
        (torch.func.grad(lambda x: ops.relu.each([x])[0].sum()), xs[0].detach()),
        dual,
    ]:
        with pytest.raises(RuntimeError, match=r"relu\.each has no gradient"):
            call(*arguments)


def test_a_parameter_list_is_not_stacked_and_shared():
    xs = tensors(3, 3)
    with torch.no_grad(), pytest.raises(TypeError, match="`target` must be a list or an array"):
        ops.mse_loss.each(xs, torch.nn.ParameterList(xs))


@pytest.mark.parametrize("others", [[], [2.0]])
def test_items_draw_as_plain_calls_do(others):
    xs = tensors(200, 200, 300)
    for _ in range(2):
        torch.manual_seed(1)
        expected = [*(ops.dropout(x)[1] for x in xs), torch.rand(3)]
        torch.manual_seed(1)
        masks = ops.dropout.each(others + xs)[1][len(others) :]
        torch.testing.assert_close([*masks, torch.rand(3)], expected)


def test_autocast_widens_losses():
    xs = tensors(8, 9, dtype=torch.bfloat16)
    for enabled in (False, True, True, False):
        with torch.autocast("cpu", enabled=enabled):
            expected = [ops.mse_loss(x, -x) for x in xs]
            torch.testing.assert_close(ops.mse_loss.each(xs, [-x for x in xs]), expected)


def test_the_profiler_sees_one_call():
    xs = tensors(5, 6, 5)
    for _ in range(2):
        with torch.profiler.profile() as profile:
            ops.leaky_relu.each(xs, 0.5, out=xs)
    assert [e.name for e in profile.events() if "opgen" in e.name] == ["opgen::leaky_relu.each"]
    torch.testing.assert_close(xs, [F.leaky_relu(x, 0.25) for x in tensors(5, 6, 5)])


def test_captured_compiled_and_batched_code_writes_once():
    from torch.fx.experimental.proxy_tensor import make_fx

    def update(x, y):
        return ops.leaky_relu.each([x, y], 0.5, out=[x, y])

    compiled = torch.compile(update, backend="aot_eager", fullgraph=True)
    for function in (make_fx(update)(*tensors(4, 4)), compiled):
        xs = tensors(4, 4)
        function(*xs)
        torch.testing.assert_close(xs, [F.leaky_relu(x, 0.5) for x in tensors(4, 4)])
    torch.vmap(update)(*(xs := tensors((2, 4), (2, 3))))
    torch.testing.assert_close(xs, [F.leaky_relu(x, 0.5) for x in tensors((2, 4), (2, 3))])


def test_a_compiled_training_step_does_not_recompile_for_the_optimizer():
    from examples.optimizer import AdamW

    (param,) = tensors(4)
    param.grad, graphs, expected = torch.ones(4), [], param - 3e-3
    optimizer = AdamW([param], weight_decay=0)
    step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        step()
    torch.testing.assert_close(param, expected)
    assert len(graphs) <= 1


def test_the_optimizer_follows_pytorchs_and_swaps_states_with_it():
    from examples.optimizer import AdamW

    def train(kinds):
        params = [x.requires_grad_() for x in tensors((4, 5), 5, (), 7, dtype=torch.float64)]
        saved, losses = None, []
        for kind in kinds:
            second = {"params": params[2:], "lr": torch.tensor(0.25), "betas": (0.5, 0.8)}
            optimizer = kind([{"params": params[:2]}, second], lr=0.1, weight_decay=0.2)
            if saved:
                optimizer.load_state_dict(saved)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            for step in range(4):

                def closure(optimizer=optimizer, used=params if step % 2 else params[::2]):
                    optimizer.zero_grad()
                    (loss := sum(x.sin().sum() for x in used)).backward()
                    return loss

                losses.append(optimizer.step(closure))
                schedule.step()
            saved = copy.deepcopy(optimizer).state_dict()
        return params, losses, [int(saved["state"][at]["step"]) for at in range(4)]

    theirs = torch.optim.AdamW
    torch.testing.assert_close(train([AdamW, theirs, AdamW]), train([theirs] * 3))
    with pytest.raises(ValueError, match="betas"):
        AdamW(tensors(1), betas=(0.9, 1.0))
    optimizer = AdamW(params := tensors(1))
    optimizer.load_state_dict(theirs(params, amsgrad=True).state_dict())
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.step()
