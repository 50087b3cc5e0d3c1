"""A plan made ready for the executor: encoded, with its kernels compiled and loaded on a device."""

from __future__ import annotations

import enum
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from opgen.errors import BackendUnavailable
from opgen.ir import dtypes
from opgen.ir.node import Node
from opgen.plan.call import Strides, to_word
from opgen.plan.encoding import Encoded, encode, pack
from opgen.plan.launch import Launch
from opgen.plan.planner import Plan
from opgen.plan.terms import Buffer
from opgen.runtime import compiling, overlap
from opgen.runtime.compiling import Key, Source
from opgen.runtime.native import loader
from opgen.runtime.request import Request
from opgen.runtime.views import Layout, View

# Compiles a kernel if the cache lacks it, and gives its address or handle. It takes the kernel's
# key, what renders its source, and its name.
Load = Callable[[Key, Source, str], int]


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

    def kernel(self, key: Key, source: Source, name: str) -> int:
        """As `Load`. `source` is called only if neither memory nor disk has the kernel."""
        key = tuple(key)
        if key not in self._kernels:
            self._kernels[key] = self._load(key, source, name)
        return self._kernels[key]

    def kernels(self, wanted: Sequence[tuple[Key, Source]], name: str) -> list[int]:
        """`kernel` for each. Those that the cache lacks are compiled side by side."""
        new = {tuple(key): source for key, source in wanted if tuple(key) not in self._kernels}
        if len(new) > 1:
            compiling.SideBySide(partial(self._fetch, name=name), new.items()).run()
        return [self.kernel(key, source, name) for key, source in wanted]

    def _fetch(self, key: Key, source: Source, name: str) -> None:
        """Has the cache hold a kernel. Any thread may call it."""
        self.kernel(key, source, name)


class Executable(NamedTuple):
    plan: Plan
    encoded: Encoded
    kernels: list[int]
    device: bytes  # an `OpgenDevice`
    layouts: list[Layout | None]  # of the outputs, and then of the temporaries


class Ready(NamedTuple):
    """An executable with one call's numbers, and all that its steps make of them."""

    executable: Executable
    words: array[int]  # the slots that follow the buffers and the seeds
    evaluated: bool  # by the executor, which can then do the same for later calls


def _layout(buffer: Buffer) -> Layout:
    dtype = dtypes.to_numpy(buffer.dtype)
    return Layout.of(buffer.shape, dtype, [step * dtype.itemsize for step in buffer.strides or ()])


def _lists(request: Request, device: Device) -> bool:
    """Whether it also needs the kernels that serve many calls in one launch."""
    return request.rehearsal and device.head[0] is DeviceKind.CUDA


def _compile(
    request: Request,
    device: Device,
    strides: Sequence[Strides],
    misaligned: Sequence[Node | int],
    aliases: Sequence[tuple[Node, int]],
) -> Executable:
    call, code, target = request.call, request.code, device.target
    loader.prepare()
    inputs = dict(zip(request.arrays, strides))
    plan = call.plan(target, inputs, strides[len(inputs) :], misaligned, aliases)
    encoded = encode(plan, call, request.specialised)
    variants = [launch.variant for launch in plan.launches]
    if _lists(request, device):
        variants += [each._replace(listed=True) for each in variants]
    wanted = [(code.key(each, target), partial(code.source, each, target)) for each in variants]
    try:
        kernels = device.kernels(wanted, code.kernel_name)
    except BackendUnavailable as problem:
        problem.args = (f"{call.name}: {problem}",)
        raise
    layouts = [_layout(each) if each else None for each in (*plan.outputs, *plan.temporaries)]
    return Executable(plan, encoded, kernels, pack([*device.head, *kernels, 0]), layouts)


def evaluate(
    request: Request, executable: Executable, extension: ModuleType | None, again: bool = True
) -> Ready:
    """Works out the kernels' arguments for a call that has passed its checks."""
    call, encoded = request.call, executable.encoded
    first = len(encoded.sizes) + len(request.seeds)
    slots = array("Q", [0] * first + [*map(to_word, call.numbers.values())])
    slots.extend([0] * encoded.step_count)
    if extension and extension.evaluate(encoded.data, slots):
        return Ready(executable, slots[first:], True)
    # Outside the extension the executor lacks NumPy's mathematics, so Python does this part.
    real, values = request.specialised.real, encoded.values.items()
    words = {(slot, call.word(node, real)) for node, slot in values if slot >= first}
    if again and (extension or len(words) > len(dict(words))):
        # The launches fit, but the steps were made for a call that took another branch.
        encoded = encode(executable.plan, call, request.specialised)
        return evaluate(request, executable._replace(encoded=encoded), extension, again=False)
    for slot, word in words:
        slots[slot] = word
    return Ready(executable, slots[first:], False)


def _address(array: Any) -> int:
    address: int = array.pointer if type(array) is View else array.ctypes.data
    return address


def _misaligned(request: Request, arrays: Sequence[Any]) -> tuple[Node | int, ...]:
    """As `Call.plan` takes them."""
    names: list[Node | int] = [*request.arrays, *range(len(request.out))]
    return tuple(
        name
        for name, each in zip(names, arrays)
        if each is not None and _address(each) % Buffer.ALIGNMENT
    )


def _aliases(request: Request, arrays: Sequence[Any]) -> tuple[tuple[Node, int], ...]:
    """As `Call.plan` takes them. Only a scatter leaves a part of its result as it was."""
    if not request.call.program.scatters:
        return ()
    places = [a is not None and (_address(a), a.shape, a.strides, a.dtype) for a in arrays]
    return tuple(
        (node, at)
        for node, source in zip(request.arrays, places)
        for at, target in enumerate(places[len(request.arrays) :])
        if source == target
    )


class _Kind(NamedTuple):
    """What a plan depends on besides the call's own checks."""

    device: Device
    strides: tuple[Strides, ...]
    misaligned: tuple[Node | int, ...]
    aliases: tuple[tuple[Node, int], ...]
    lists: bool


def _kind(request: Request, device: Device, arrays: Sequence[Any]) -> _Kind:
    strides = tuple([None if each is None else each.strides for each in arrays])
    misaligned = _misaligned(request, arrays) if device.target == "cuda" else ()
    return _Kind(device, strides, misaligned, _aliases(request, arrays), _lists(request, device))


def compiled(request: Request, device: Device, arrays: Sequence[Any]) -> Executable:
    """For a call on these arrays: the inputs, and then an array or None for each output."""
    call, kind = request.call, _kind(request, device, arrays)

    def build() -> Executable:
        with compiling.announced(call.name):
            return _compile(request, device, kind.strides, kind.misaligned, kind.aliases)

    found: Executable = request.memo.get((call.fixed, kind), build)
    return found


def find(request: Request, device: Device, arrays: Sequence[Any]) -> Ready:
    """`compiled`, and then `evaluate`."""

    def make() -> Ready:
        return evaluate(request, compiled(request, device, arrays), loader.extension())

    found: Ready = request.call.memo.get(_kind(request, device, arrays), make)
    return found


def endangered(
    ready: Ready, arrays: Mapping[Node, overlap.Array], out: Sequence[overlap.Array | None]
) -> list[Node]:
    """The inputs that must be copied before the plan writes to `out`."""
    plan = ready.executable.plan
    return [
        node
        for node, source in arrays.items()
        if any(
            target is not None
            and overlap.must_copy(source, target, (plan.inputs[node], buffer) in plan.in_place)
            for target, buffer in zip(out, plan.outputs)
        )
    ]


def slots_of(request: Request, ready: Ready, addresses: Sequence[int]) -> array[int]:
    """`addresses` has one for each buffer. The executor allocates a temporary that has 0."""
    return array("Q", [*addresses, *request.seeds.values()]) + ready.words


def launches_of(ready: Ready, slots: array[int]) -> Iterator[tuple[Launch, int, array[int]]]:
    """For a caller that does without the executor: each launch, its kernel, and its words."""
    plan, encoded, kernels, *_ = ready.executable
    for launch, patches, kernel in zip(plan.launches, encoded.patches, kernels):
        words = array("Q", pack(launch.params.words))
        for word, slot in patches:
            words[word] = (words[word] + slots[slot]) % 2**64
        yield launch, kernel, words


def run(
    request: Request, ready: Ready, addresses: Sequence[int], streams: bytes | None = None
) -> None:
    """Has the executor launch the kernels. `streams` is an `OpgenStreams`."""
    library, slots = loader.load(), slots_of(request, ready, addresses)
    plan, device = ready.executable.encoded.data, ready.executable.device
    library.opgen_borrow_threads(request.lender and request.lender.threads)
    status = library.opgen_run(plan, device, slots.buffer_info()[0], streams)
    library.opgen_borrow_threads(None)
    if status:
        error = MemoryError if status == loader.NO_MEMORY else RuntimeError
        raise error(f"{request.call.name}: {library.opgen_error().decode(errors='replace')}")
