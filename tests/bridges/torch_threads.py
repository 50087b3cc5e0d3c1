"""Run by test_torch_routes.py, in a process whose threads it can count."""

import multiprocessing
import os

for name in ("OPGEN_BACKEND", "OPGEN_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.pop(name, None)

import torch  # noqa: E402

torch.set_num_threads(3)
x = torch.randn(512, 4096)
x.exp()  # starts OpenMP's threads, after which they hang in a forked child


def thread_count():
    return len(os.listdir("/proc/self/task"))


def call():
    from opgen import ops

    return [ops.log_softmax(x).numpy().tobytes() for _ in range(3)]


def in_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(call).get(timeout=200)


found = in_child()  # which is the first to import opgen
before = thread_count()
found += call()
assert thread_count() <= before, "opgen has started threads of its own"
found += in_child()

torch.set_num_threads(1)
found += call()
assert thread_count() <= before

# OpenMP starts more threads only when it is given work for them.
torch.set_num_threads(before + 4)
before = thread_count()
found += call()
assert thread_count() > before, "the kernel has not run on PyTorch's threads"
before = thread_count()
torch.randn(1 << 22).exp()
assert thread_count() == before

import opgen  # noqa: E402

opgen.set_num_threads(2)
assert set(found) == {opgen.ops.log_softmax(x.numpy()).tobytes()}
