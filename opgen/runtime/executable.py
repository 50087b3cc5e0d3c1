"""A plan made ready for the executor: encoded, with its kernels compiled and loaded on a device."""

from __future__ import annotations

import enum
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from opgen.ir import dtypes
from opgen.ir.node import Node
from opgen.plan.call import to_word
from opgen.plan.encoding import Encoded, encode, pack, size_of
from opgen.plan.planner import Plan
from opgen.plan.terms import Buffer
from opgen.runtime import overlap
from opgen.runtime.native import loader
from opgen.runtime.request import Request
from opgen.runtime.views import Layout

_CUDA_WORDS = 512  # of a kernel's argument

# Compiles a kernel if the cache lacks it, and gives its address or handle. It takes the kernel's
# key, what renders its source, and its name.
Load = Callable[[Sequence[str], Callable[[], str], str], int]


class DeviceKind(enum.IntEnum):
    CPU = 0
    CUDA = 1
    SIMULATOR = 2


class Device:
    """The CPU, the simulator or one GPU. Each lasts as long as the process, as its kernels do."""

    def __init__(self, kind: DeviceKind, load: Load, handle: int = 0, pools: bool = False) -> None:
        self.target = "cpu" if kind is DeviceKind.CPU else "cuda"
        self.head = kind, handle, pools  # of `OpgenDevice` in native/executor.h
        self._load, self._kernels = load, dict[tuple[str, ...], int]()

    def kernel(self, key: Sequence[str], source: Callable[[], str], name: str) -> int:
        """As `Load`. `source` is called only if neither memory nor disk has the kernel."""
        key = tuple(key)
        if key not in self._kernels:
            self._kernels[key] = self._load(key, source, name)
        return self._kernels[key]


class Executable(NamedTuple):
    plan: Plan
    encoded: Encoded
    kernels: list[int]
    device: bytes  # an `OpgenDevice`
    layouts: list[Layout | None]  # of the outputs, and then of the temporaries


class Ready(NamedTuple):
    """An executable and one call's slots, which lack only the buffers' addresses."""

    executable: Executable
    slots: array[int]
    evaluated: bool  # by the executor, which can then do the same for later calls

    def place(self, addresses: Sequence[int]) -> None:
        self.slots[: len(addresses)] = array("Q", addresses)


def _layout(buffer: Buffer | None) -> Layout | None:
    if buffer is None:
        return None
    dtype = dtypes.to_numpy(buffer.dtype)
    strides = tuple(step * dtype.itemsize for step in buffer.strides or ())
    return Layout(buffer.shape, dtype, strides, size_of(buffer))


def find(
    request: Request, device: Device, arrays: Mapping[Node, Any], out: Sequence[Any]
) -> Executable:
    """The executable for a call on arrays with these strides."""
    call, code, target = request.call, request.code, device.target
    strides = {node: each.strides for node, each in arrays.items()}
    given = [None if each is None else each.strides for each in out]

    def make() -> Executable:
        plan = call.plan(target, strides, given)
        longest = max((len(launch.params.words) for launch in plan.launches), default=0)
        if target == "cuda" and longest > _CUDA_WORDS:
            raise ValueError(
                f"{call.name}: too many operands and unmergeable axes for one CUDA kernel; "
                "make the inputs contiguous, or fuse less"
            )
        encoded = encode(plan, call, request.specialised)
        loader.prepare()
        kernels = [
            device.kernel(
                code.key(each, target), partial(code.source, each, target), code.kernel_name
            )
            for each in (launch.variant for launch in plan.launches)
        ]
        layouts = list(map(_layout, [*plan.outputs, *plan.temporaries]))
        return Executable(plan, encoded, kernels, pack([*device.head, *kernels]), layouts)

    found: Executable = request.memo.get((device, call.fixed, *strides.values(), *given), make)
    return found


def endangered(
    plan: Plan, arrays: Mapping[Node, overlap.Array], out: Sequence[overlap.Array | None]
) -> list[Node]:
    """The inputs that must be copied before the plan writes to `out`."""
    return [
        node
        for node, source in arrays.items()
        if any(
            target is not None
            and overlap.must_copy(source, target, (plan.inputs[node], buffer) in plan.in_place)
            for target, buffer in zip(out, plan.outputs)
        )
    ]


def _slots(encoded: Encoded, request: Request) -> array[int]:
    words = [*request.seeds.values(), *map(to_word, request.call.numbers.values())]
    return array("Q", [0] * len(encoded.sizes) + words + [0] * encoded.step_count)


def evaluate(executable: Executable, request: Request) -> Ready:
    """Works out the kernels' arguments for a call that has passed its checks."""
    slots = _slots(executable.encoded, request)
    if extension := loader.extension():
        if extension.evaluate(executable.encoded.data, slots):
            return Ready(executable, slots, True)
        # The launches fit, but the steps were made for a call that took another branch.
        encoded = encode(executable.plan, request.call, request.specialised)
        executable, slots = executable._replace(encoded=encoded), _slots(encoded, request)
        if extension.evaluate(encoded.data, slots):
            return Ready(executable, slots, True)
    # Without the extension the executor lacks NumPy's mathematics, so Python does this part.
    encoded = executable.encoded
    for node, slot in encoded.values.items():
        if node not in request.seeds:
            slots[slot] = request.call.word(node, request.specialised.real)
    return Ready(executable, slots, False)


def run(name: str, ready: Ready, streams: Sequence[int] = (), waits: bool = False) -> None:
    """Has the executor launch the kernels. The streams are as in `OpgenStreams`."""
    library, executable = loader.load(), ready.executable
    queue = pack([waits, len(streams), *streams]) if streams else None
    slots = ready.slots.buffer_info()[0]
    if status := library.opgen_run(executable.encoded.data, executable.device, slots, queue):
        error = MemoryError if status == loader.NO_MEMORY else RuntimeError
        raise error(f"{name}: {library.opgen_error().decode(errors='replace')}")
