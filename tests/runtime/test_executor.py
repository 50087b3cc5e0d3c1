"""The executor, alone and inside the extension: launches, the pool and the allocator."""

import ctypes
import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import opgen
from opgen import ops
from opgen.plan.encoding import encode, pack
from opgen.runtime import host, shipped
from opgen.runtime.compiler import find_compiler
from opgen.runtime.native import loader, threads
from opgen.runtime.op import op_of
from opgen.runtime.views import Layout

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

KERNELS = r"""
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>
#define KERNEL(name) void name(const int64_t* words, int64_t begin, int64_t end, char* scratch)
#define EACH_TASK for (int64_t task = begin; task < end; task++)
#define ARRAY(index) ((int64_t*)words[index])

KERNEL(add) { EACH_TASK ARRAY(1)[task] = ARRAY(0)[task] + words[2]; }

// Counts a visit to each task whose scratch was aligned and stayed its own.
KERNEL(visit) {
  EACH_TASK {
    memset(scratch, task, words[1]);
    int intact = (uintptr_t)scratch % 64 == 0;
    for (int64_t at = 0; at < words[1]; at++) intact &= ((volatile char*)scratch)[at] == (char)task;
    __atomic_fetch_add(ARRAY(0) + task, intact, __ATOMIC_RELAXED);
  }
}

// Waits until words[2] parties are present, or gives up, and says where each task ran.
KERNEL(meet) {
  EACH_TASK {
    __atomic_fetch_add(ARRAY(1), 1, __ATOMIC_SEQ_CST);
    for (int tries = 0; tries < 20000; tries++) {
      if (__atomic_load_n(ARRAY(1), __ATOMIC_SEQ_CST) >= words[2]) break;
      usleep(1000);
    }
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    ARRAY(0)[3 * task] = (int64_t)pthread_self();
    ARRAY(0)[3 * task + 1] = sigismember(&blocked, SIGINT);
    ARRAY(0)[3 * task + 2] = __atomic_load_n(ARRAY(1), __ATOMIC_SEQ_CST);
  }
}
"""
ADDRESSES = ((0, 0), (1, 1))
needs_extension = pytest.mark.skipif(not loader._extension_recipe(), reason="needs Python.h")


@functools.cache
def kernel(name):
    library = ctypes.CDLL(str(find_compiler().library([KERNELS], lambda: KERNELS, ["-O1"], "c")))
    return ctypes.cast(library[name], ctypes.c_void_p).value


def int64s(count):
    return Layout((count,), np.dtype(np.int64), (8,), 8 * count)


def launch(name, words, patches, tasks, parallel=False, scratch=0):
    flat = [at for pair in patches for at in pair]
    return kernel(name), [tasks, 1, 1, parallel, scratch, len(words), len(patches), *words, *flat]


def run(launches, arrays, numbers=(), temporaries=()):
    """Run a plan whose slots are the arrays, the temporaries of these sizes, and the numbers."""
    sizes = [*(array.nbytes for array in arrays), *temporaries]
    plan = [len(sizes), len(temporaries), len(numbers), 0, len(launches), False, *sizes]
    plan += [word for _, words in launches for word in words]
    device = [*host.CPU.head, *(function for function, _ in launches)]
    slots = [*(array.ctypes.data for array in arrays), *[0] * len(temporaries), *numbers]
    buffer = ctypes.create_string_buffer(pack(slots))
    return loader.load().opgen_run(pack(plan), pack(device), buffer, None)


def meeting(tasks, parties, present):
    places = np.empty((tasks, 3), np.int64)
    assert not run([launch("meet", (0, 0, parties), ADDRESSES, tasks, True)], [places, present])
    return places


def meet(count):
    return meeting(count, count, np.zeros(1, np.int64))


def allocate(layout):
    return loader.extension().empty(layout)


def pooled_bytes():
    return loader.extension().pooled_bytes()


def run_script(script, **environment):
    imports = "import sys, numpy, opgen\nfrom opgen.runtime.native import loader, threads\n"
    return subprocess.check_output(
        [sys.executable, "-c", imports + script],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        text=True,
        timeout=120,
    ).split()


@pytest.fixture(autouse=True)
def restore_threads():
    before = threads.get_num_threads()
    yield
    threads.set_num_threads(before)


def unload(monkeypatch, headers):
    for name in ("_library", "_extension"):
        monkeypatch.setattr(loader, name, None)
    monkeypatch.setattr(loader, "_python_headers", lambda: headers)
    monkeypatch.setattr(shipped, "borrow", lambda *_: None)  # The cache has the extension.
    monkeypatch.setattr(threads, "_resize_pool", None)


@pytest.fixture(params=[pytest.param("extension", marks=needs_extension), "alone"])
def binding(request, monkeypatch):
    if request.param == "alone":
        unload(monkeypatch, None)
    assert (loader.extension() is None) == (request.param == "alone")


@pytest.mark.usefixtures("binding")
class TestLaunches:
    def test_they_run_in_order_on_private_words_and_through_temporaries(self):
        first = launch("add", (8, 0, 100), ((0, 0), (1, 2), (2, 3)), 3)
        second = launch("add", (0, 0, 1), ((0, 2), (1, 1), (2, 4)), 3)
        x, y = np.arange(4), np.zeros(3, np.int64)
        assert run([first, second], [x, y], [10, -2], temporaries=[24]) == 0
        assert y.tolist() == [110, 111, 112]

    def test_an_op_runs_with_new_attributes_and_any_layout(self):
        op = opgen.load(opgen.resources.OPDEFS / "leaky_relu.yaml")
        x = np.linspace(-1, 1, 24).reshape(2, 3, 4).transpose(1, 2, 0)
        for slope in (0.5, 0.25, 2):
            y = op(x, slope)
            assert np.array_equal(y, np.where(x > 0, x, slope * x))
            assert y.strides == x.strides and y.flags.owndata

    def test_values_that_one_call_finds_equal_may_differ_in_the_next(self):
        op = opgen.loads(
            "inputs: [x]\noutputs: [y]\nattrs: {a: {type: float}}\n"
            "forward: y = x * a + (a if a > 0 else size(x, 1) if a < -5 else 100)"
        )
        for a in (2.0, -1.0, 3.0):
            assert op(np.ones(1), a) == a + (a if a > 0 else 100)

    def test_running_out_of_memory_raises(self):
        assert run([], [], temporaries=[2**61]) == loader.NO_MEMORY
        assert run([launch("visit", (), (), 2, True, 2**61)], []) == loader.NO_MEMORY
        with pytest.raises(MemoryError):
            ops.relu(np.broadcast_to(1.0, 2**58), backend="cpu")
        assert get_handler_name() == "default_allocator"

    @pytest.mark.parametrize("count", [1, 2, 7])
    def test_each_task_runs_once_with_its_own_scratch(self, count):
        threads.set_num_threads(count)
        for tasks, scratch in [(0, 1), (1, 1), (5, 3 << 20), (64, 100), (10007, 64)]:
            visit = launch("visit", (0, scratch), ((0, 0),), tasks, True, scratch)
            assert not run([visit] * 3, [visits := np.zeros(tasks + 1, np.int64)])
            assert visits.tolist() == [3] * tasks + [0]

    @pytest.mark.parametrize("count", [7, 2])
    def test_every_thread_takes_part_and_workers_block_signals(self, count):
        threads.set_num_threads(count)
        blocks = {thread: blocked for thread, blocked, _ in meet(count).tolist()}
        assert blocks.pop(threading.get_ident()) == 0
        assert list(blocks.values()) == [1] * (count - 1)

    def test_concurrent_callers_and_resizing(self):
        add, x = launch("add", (0, 0, 0), (*ADDRESSES, (2, 2)), 40000, True), np.arange(40000)

        def work(offset):
            for turn in range(200):
                threads.set_num_threads(1 + turn % 6)
                assert not run([add], [x, y := np.empty_like(x)], [offset])
                assert np.array_equal(y, x + offset)

        with ThreadPoolExecutor(4) as executor:
            list(executor.map(work, range(4)))

    def test_a_child_forked_during_a_job_has_its_own_pool(self):
        threads.set_num_threads(2)
        present = np.zeros(1, np.int64)
        with ThreadPoolExecutor(1) as executor:
            job = executor.submit(meeting, 2, 3, present)
            while present[0] < 2:
                os.sched_yield()
            if (child := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    if loader.extension():
                        allocate(int64s(1 << 17)).fill(1)
                    os._exit(len(set(meet(2)[:, 0])))
                finally:
                    os._exit(99)
            present += 1
            assert job.result()[:, 2].tolist() == [3, 3]
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


class TestStartUp:
    def test_settings_need_no_compiler(self):
        script = """
opgen.release_memory()
print(loader.loaded_extension(), threads.get_num_threads())
threads.set_num_threads(5)
print(threads.get_num_threads())
"""
        assert run_script(script, CXX="missing", OPGEN_NUM_THREADS="3") == ["None", "3", "5"]

    def test_the_default_thread_count(self, monkeypatch):
        monkeypatch.setattr(threads, "_count", None)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4}, raising=False)
        for ours, openmp, expected in [("", "", 3), ("", "6,2", 6), ("5", "6", 5)]:
            monkeypatch.setenv("OPGEN_NUM_THREADS", ours)
            monkeypatch.setenv("OMP_NUM_THREADS", openmp)
            assert threads.get_num_threads() == expected
        monkeypatch.setenv("OPGEN_NUM_THREADS", "0")
        with pytest.warns(UserWarning, match="OPGEN_NUM_THREADS"):
            assert threads.get_num_threads() == 6

    @pytest.mark.parametrize("count", [0, -1, 2**31, 2.0, True, None])
    def test_a_bad_thread_count_is_refused(self, count):
        with pytest.raises(ValueError if type(count) is int else TypeError):
            threads.set_num_threads(count)

    def test_prepare_fills_the_cache_and_a_warm_start_is_light(self, tmp_path):
        join = "import threading; [each.join() for each in threading.enumerate()[1:]]"
        run_script(f"loader.prepare(); {join}", OPGEN_CACHE_DIR=str(tmp_path))
        script = """
sys.modules.update(subprocess=None, tempfile=None, shutil=None)
loader.prepare()
print(loader.available())
"""
        assert run_script(script, OPGEN_CACHE_DIR=str(tmp_path)) == ["True"]

    def test_headers_that_do_not_compile_lead_to_ctypes(self, tmp_path, monkeypatch):
        (tmp_path / "Python.h").write_text("#include <no/such/header.h>\n")
        unload(monkeypatch, tmp_path)
        assert loader.extension() is None
        assert not run([launch("add", (0, 0, 5), ADDRESSES, 2)], [x := np.arange(2), x])
        assert x.tolist() == [5, 6]


@needs_extension
class TestAllocator:
    @pytest.mark.parametrize(
        ("shape", "dtype", "strides"),
        [
            ((), np.float64, ()),
            ((0, 3), np.float32, (12, 4)),
            ((2, 1, 3), ml_dtypes.bfloat16, (2, 12, 4)),
            ((300, 2, 400), np.float32, (4, 480000, 1200)),
        ],
    )
    def test_allocations_are_as_asked(self, shape, dtype, strides):
        layout = Layout(shape, np.dtype(dtype), strides, np.empty(shape, dtype).nbytes)
        for array in (allocate(layout), layout.on_host()):
            assert (type(array), array.shape, array.dtype) == (np.ndarray, shape, dtype)
            assert array.strides == strides or array.size == 0
            assert array.flags.owndata and array.flags.writeable

    def test_only_large_outputs_use_the_handler(self):
        arrays = allocate(int64s(32767)), allocate(int64s(32768)), np.empty(32768)
        assert [get_handler_name(array) == "opgen" for array in arrays] == [False, True, False]

    def test_blocks_are_aligned_and_none_starts_just_after_an_input(self):
        arrays = [allocate(int64s(1 << 19)) for _ in range(4)]
        (offset,) = {array.ctypes.data % 4096 for array in arrays}
        assert offset % 64 == 0 and offset >= 2048

    def test_freed_blocks_are_reused_and_released(self):
        gc.collect()
        opgen.release_memory()
        page = allocate(int64s(1 << 20)).ctypes.data // 4096
        assert pooled_bytes() >= 8 << 20
        small, same = allocate(int64s(1 << 16)), allocate(int64s(1 << 20))
        assert same.ctypes.data // 4096 == page and pooled_bytes() == 0
        del small, same
        opgen.release_memory()
        assert pooled_bytes() == 0

    def test_the_cap(self):
        script = """
for count, size in (5, 1 << 20), (1, 4 << 20):
    [loader.extension().empty(((size,), numpy.dtype("u1"), (1,), size)) for _ in range(count)]
    print(loader.extension().pooled_bytes() >> 20)
"""
        assert run_script(script, OPGEN_POOL_MB="3") == ["2", "2"]

    def test_resizing_keeps_the_data(self):
        array = allocate(int64s(40000))
        array[:] = np.arange(40000)
        for size in (400000, 10):
            array.resize(size, refcheck=False)
            assert np.array_equal(array[:40000], np.arange(min(size, 40000)))

    def test_tracemalloc_sees_outputs(self):
        loader.load()
        tracemalloc.start()
        try:
            allocate(int64s(1 << 20))
            now, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert now < 1 << 20 and peak >= 8 << 20


PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
static const uint64_t plan[] = {%(plan)s};
int main(int count, char** given) {
  float x[4] = {-2, -1, 0, 3}, y[4];
  uint64_t slots[%(slots)d] = {(uintptr_t)x, (uintptr_t)y};
  struct { OpgenDevice head; void* kernel; } cpu = {{OPGEN_CPU}};
  cpu.kernel = dlsym(dlopen(given[1], RTLD_NOW), given[2]);
  for (int at = 3; at < count; at++) {
    double scale = atof(given[at]);
    memcpy(slots + 2, &scale, sizeof scale);
    if (!opgen_evaluate((const OpgenPlan*)plan, slots, NULL)) puts("refused");
    else if (opgen_run((const OpgenPlan*)plan, &cpu.head, slots, NULL)) puts(opgen_error());
    else printf("%%g,%%g,%%g,%%g\n", y[0], y[1], y[2], y[3]);
  }
}
"""


def test_a_c_program_runs_a_plan_with_no_python(tmp_path):
    op = opgen.loads(
        "inputs: [x]\noutputs: [y]\nattrs: {scale: {type: float}}\nrequire: [scale > 0]\n"
        "forward: y = x * log2(scale)"
    )
    function = op_of(op)[0].forward
    signatures, arrays, _ = function.bind([np.empty(4, np.float32), 2.0])
    call, specialised = function.prepare(signatures)
    plan = call.plan("cpu", dict.fromkeys(arrays, (4,)), [None])
    encoded, code, (only,) = encode(plan, call, specialised), function.code, plan.launches
    compiler, source = find_compiler(), functools.partial(code.source, only.variant, "cpu")
    library = compiler.library(code.key(only.variant, "cpu"), source, host.FLAGS)

    folder = Path(loader.__file__).parent
    words = ", ".join(f"{word}u" for word in np.frombuffer(encoded.data, np.uint64))
    text = "".join(f'#include "{folder / name}"\n' for name in loader.EXECUTOR_FILES)
    text += PROGRAM % {"plan": words, "slots": 3 + encoded.step_count}
    (tmp_path / "main.c").write_text(text)
    build = [*compiler.command, "-x", "c", "main.c", "-o", "main", "-pthread", "-lm", "-ldl"]
    subprocess.run(build, cwd=tmp_path, check=True)
    command = [tmp_path / "main", library, code.kernel_name, "8", "-1", "0.5"]
    printed = subprocess.check_output(command, env={}, text=True)
    assert printed.split() == ["-6,-3,0,9", "refused", "2,1,-0,-3"]
