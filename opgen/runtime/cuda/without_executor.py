"""Does the executor's job on a GPU, slowly, where no C compiler can build it.

It reads the same encoded plan, and follows `run_on_gpu` in native/executor.c.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence

from opgen.runtime.cuda import driver
from opgen.runtime.cuda.driver import Gpu, Memory, check, cuda
from opgen.runtime.executable import Ready, launches_of, slots_of
from opgen.runtime.request import Request
from opgen.runtime.views import DEFAULT_STREAM


def _launch_all(ready: Ready, slots: array[int], gpu: Gpu, stream: int) -> None:
    plan, encoded, *_ = ready.executable
    temporaries = []  # They are freed in the stream's order, as this returns.
    for at in range(len(encoded.sizes) - len(plan.temporaries), len(encoded.sizes)):
        if not slots[at]:
            temporaries.append(Memory(gpu, encoded.sizes[at], stream))
            slots[at] = temporaries[-1].pointer
    for launch, kernel, words in launches_of(ready, slots):
        arguments = array("Q", [words.buffer_info()[0]])
        shape = launch.tasks, 1, 1, *launch.block, 1
        answer = cuda.cuLaunchKernel(kernel, *shape, 0, stream, arguments.buffer_info()[0], 0)
        check(answer, "launch a kernel")


def run(
    request: Request,
    ready: Ready,
    addresses: Sequence[int],
    gpu: Gpu,
    streams: Sequence[int],
    waits: bool,
) -> None:
    own, *others = streams
    if capturing := driver.is_capturing(own):
        others, waits = [each for each in others if each != DEFAULT_STREAM], False
    if capturing and ready.executable.encoded.draws:
        raise RuntimeError(
            f"{request.call.name}: it draws random numbers, and a CUDA graph would replay one mask "
            "for ever; call it outside the capture"
        )
    for other in others:
        driver.order(other, own)
    try:
        _launch_all(ready, slots_of(request, ready, addresses), gpu, own)
    finally:
        for other in others:
            driver.order(own, other)
    if waits:
        check(cuda.cuStreamSynchronize(own), "finish")
