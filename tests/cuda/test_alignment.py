"""A plan that was made for aligned arrays never runs on others."""

import contextlib
import ctypes
import functools
import itertools
from unittest import mock

import numpy as np
import pytest
import standin
from numpy.testing import assert_allclose, assert_array_equal
from scenarios import EVERY_PATH, Interfaced, add, driver_does, on_standin, python_runs, start

import opgen
from opgen import ops
from opgen.plan.call import Call
from opgen.runtime import executable
from opgen.runtime.native import loader
from opgen.runtime.views import Layout

N = 256
VALUES = np.arange(N + 8, dtype=np.float32)
# Where `a`, `b` and `out` start, in elements. A shift of 2 is aligned to 8 bytes, and 4 to 16.
SHIFTS = [*itertools.product((0, 1), repeat=3), (4, 2, 4), (3, 4, 2)]

needs_standin = pytest.mark.skipif(bool(standin.missing()), reason=str(standin.missing()))


def flags_of(plan):
    assert all(buffer.aligned for buffer in plan.temporaries)
    return tuple(buffer.aligned for buffer in (*plan.inputs.values(), *plan.outputs) if buffer)


def aligned(*shifts):
    return tuple(shift % 4 == 0 for shift in shifts)


def shifted(shift):
    """`VALUES[shift : shift + N]`, as if `VALUES` were aligned."""
    room = np.empty(VALUES.size + 4, np.float32)
    whole = room[-room.ctypes.data % 16 // 4 :][: VALUES.size]
    whole[:] = VALUES
    return whole[shift : shift + N]


@contextlib.contextmanager
def plans_run():
    """Collect the flags of each plan that Python launches, having held them to its addresses."""
    seen, slots_of = [], executable.slots_of

    def note(request, ready, addresses):
        plan = ready.executable.plan
        for buffer, at in zip([*plan.inputs.values(), *plan.outputs, *plan.temporaries], addresses):
            assert not (buffer and buffer.aligned and at % 16) or request.call.name == "on_cpu"
        seen.append(flags_of(plan))
        return slots_of(request, ready, addresses)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(executable, "slots_of", note))
        if not loader.available():
            patches.enter_context(mock.patch("opgen.runtime.cuda.without_executor.slots_of", note))
        yield seen


@contextlib.contextmanager
def plans_made():
    seen, plan = [], Call.plan

    def note(*arguments):
        made = plan(*arguments)
        seen.append(flags_of(made))
        return made

    with mock.patch.object(Call, "plan", note):
        yield seen


def test_the_simulator_has_a_plan_for_each_alignment():
    for shifts in SHIFTS * 2:
        a, b, out = map(shifted, shifts)
        with plans_run() as seen:
            assert_array_equal(add(a, b, backend="cuda-sim"), a + b)
            assert_array_equal(add(a, b, out=out, backend="cuda-sim"), a + b)
        assert seen == [aligned(*shifts[:2], 0), aligned(*shifts)]


def test_a_plan_that_serves_other_numbers_keeps_its_alignment():
    for alpha, shift in enumerate((0, 1, 0, 1), 1):
        x = shifted(shift)
        with plans_run() as seen:
            assert_array_equal(ops.elu(x, alpha=float(alpha), backend="cuda-sim"), x)
        assert seen == [aligned(shift, 0)]


def test_the_copy_of_an_endangered_input_has_its_own_alignment():
    whole = shifted(0)
    x, out = whole[1:-1], whole[2:]
    expected = x + x
    with plans_run() as seen:
        assert_array_equal(add(x, x, out=out, backend="cuda-sim"), expected)
        assert_array_equal(add(out, out, out=out, backend="cuda-sim"), 2 * expected)
    assert seen == [(True, True, False), (False, False, False)]


def test_the_simulator_aligns_what_numpy_does_not(monkeypatch):
    def on_host(layout):
        room = np.empty(layout.size + 32, np.uint8)
        start = -room.ctypes.data % 16 + 8
        return np.ndarray(layout.shape, layout.dtype, room, start, layout.strides)

    monkeypatch.setattr(Layout, "on_host", on_host)
    x = np.asfortranarray(shifted(0).reshape(8, -1))
    with plans_run():
        y = add(x, x, backend="cuda-sim")
    assert (y.ctypes.data % 16, y.strides) == (0, x.strides)
    assert_array_equal(y, x + x)


def test_the_cpu_has_one_plan_and_one_route_for_every_alignment():
    fresh = opgen.loads("name: on_cpu\ninputs: [a, b]\noutputs: [y]\nforward: y = a + b")
    with plans_made() as made, plans_run() as run:
        for shifts in reversed(SHIFTS):
            a, b, out = map(shifted, shifts)
            assert_array_equal(fresh(a, b, out=out, backend="cpu"), a + b)
    assert made == [(True, True, True)]
    assert len(run) == (1 if loader.extension() else len(SHIFTS))


def test_show_plans_for_the_arrays_that_it_is_given():
    with plans_made() as seen:
        opgen.show(add, shifted(1), shifted(4))
        opgen.show(add, shifted(0), shifted(0), out=shifted(2))
        opgen.show(lambda a, b: a * b, shifted(0), shifted(1))
        opgen.show(add, shifted(1), shifted(1), target="cpu")
        opgen.show(add)
    assert seen == [aligned(*each) for each in ((1, 4, 0), (0, 0, 2), (0, 1, 0), *[(0, 0, 0)] * 2)]


@pytest.mark.peers
@pytest.mark.parametrize("compiled", [False, True])
def test_tensors_and_their_cotangents(compiled):
    torch = pytest.importorskip("torch")
    elu = functools.partial(opgen.to_torch(ops.elu), backend="cuda-sim")
    elu = torch.compile(elu, backend="aot_eager", fullgraph=True) if compiled else elu
    for first, second in [(0, 0), (1, 0), (0, 1), (0, 0)]:
        x, cotangent = (torch.from_numpy(shifted(each)) for each in (first, second))
        x.sub_(N / 2).requires_grad_()
        with plans_run() as seen:
            y = elu(x)
            (gradient,) = torch.autograd.grad(y, x, cotangent)
        assert seen[0] == aligned(first, 0)
        assert all(seen[1]) == (first == second == 0)
        expected = torch.nn.functional.elu(x)
        assert_allclose(y.detach(), expected.detach(), 1e-6)
        assert_allclose(gradient, torch.autograd.grad(expected, x, cotangent)[0], 1e-5, 1e-5)


@pytest.mark.peers
def test_show_reads_the_address_of_a_tensor_that_has_one(recwarn):
    torch = pytest.importorskip("torch")
    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(N)
    recwarn.clear()
    with plans_made() as seen:
        opgen.show(add, torch.from_numpy(shifted(1)), fake)
    assert (seen, recwarn.list) == ([(False, True, True)], [])


@pytest.mark.peers
@needs_standin
@on_standin(*EVERY_PATH)
def test_device_arrays_have_a_plan_and_a_route_for_each_alignment():
    _, gpuarray = start()
    wholes, known = [gpuarray.to_gpu(VALUES) for _ in range(3)], set()
    for shifts in SHIFTS * 2:
        a, b, out = (whole[shift : shift + N] for whole, shift in zip(wholes, shifts))
        with plans_run() as seen:
            add(a, b, out=out)
        assert_array_equal(out.get(), a.get() + b.get())
        # A route runs the plan of the call that left it, and only an equal alignment may find it.
        routed = loader.available() and loader.extension() and aligned(*shifts) in known
        assert seen == ([] if routed else [aligned(*shifts)])
        known.add(aligned(*shifts))
    with plans_run() as seen:
        # Uploads and copies are fresh.
        assert_array_equal(add(shifted(1), shifted(2), backend="cuda"), shifted(1) + shifted(2))
        x, out = wholes[0][1 : 1 + N], wholes[0][2 : 2 + N]
        assert_array_equal(add(x, x, out=out).get(), 2 * shifted(1))
    assert (seen[0], seen[-1]) == ((True, True, True), (True, True, False))
    with plans_made() as seen:
        opgen.show(add, x, wholes[1][:N])
    assert seen == [(False, True, True)]


@pytest.mark.peers
@needs_standin
@on_standin()
def test_a_fused_function_has_a_route_for_each_alignment():
    _, gpuarray = start()
    whole, square = gpuarray.to_gpu(VALUES), opgen.fuse(lambda x: x * x)
    with plans_run() as seen:
        for shift in (0, 0, 1, 4, 2, 0):
            assert_array_equal(square(whole[shift : shift + N]).get(), shifted(shift) ** 2)
    assert list(dict.fromkeys(seen)) == [(True, True), (False, True)]
    assert len(seen) <= 3


@pytest.mark.peers
@needs_standin
@on_standin()
def test_an_array_that_moves_between_two_readings_leaves_no_route():
    class Moving(Interfaced):
        @property
        def __cuda_array_interface__(self):
            shift = self.shifts.pop(0) if len(self.shifts) > 1 else self.shifts[0]
            return self.interface | {"shape": (N,), "data": (self.pointer + 4 * shift, False)}

    x = Moving(VALUES)
    x.shifts = [0, 1]
    with plans_run() as seen:
        for shift in (0, 1, 1):
            assert_array_equal(ops.relu(x).get(), shifted(shift))
    assert seen == [(True, True), (False, True)]


@pytest.mark.peers
@needs_standin
@on_standin(*EVERY_PATH)
def test_an_allocator_that_misaligns_is_refused():
    driver, gpuarray = start()
    shift, kept = ctypes.c_int(0), []

    def allocate(size):
        kept.append(driver.mem_alloc(size + 16))
        return int(kept[-1]) + shift.value

    x = gpuarray.to_gpu(VALUES, allocator=allocate)
    for _ in range(2):  # before there is a route, and after
        shift.value = 8
        refused = pytest.raises(RuntimeError, match=r"add: .* allocator .* aligned to 16 bytes")
        with driver_does(launches=0), python_runs() as seen, refused:
            add(x, x)
        shift.value = 0
        assert_array_equal(add(x, x).get(), 2 * VALUES)
    assert ("backend.py:run" in seen) != bool(loader.available() and loader.extension())
