"""The C runtime: runners on both bindings, the pool, the allocator and the dispatcher."""

import ctypes
import functools
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name
from opgen.runtime.cpu import loader, native, threads
from opgen.runtime.cpu.native import Allocation, Launch, make_runner

from opgen.runtime import seeds
from opgen.runtime.compiler import find_compiler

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
KERNEL(echo) { EACH_TASK ARRAY(0)[task] = words[1 + task]; }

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
    return Allocation((count,), np.dtype(np.int64), (8,))


def adder(count, parallel=False):
    launch = Launch(kernel("add"), (0, 0, 0), (*ADDRESSES, (2, 2)), count, parallel, 0)
    return make_runner([None, int64s(count)], [launch])


def echoer(count):
    """Return a runner whose one buffer receives its values."""
    patches = tuple((index, index) for index in range(count + 1))
    launch = Launch(kernel("echo"), (0,) * (count + 1), patches, count, False, 0)
    return make_runner([int64s(count)], [launch])


def meeting(tasks, parties):
    launch = Launch(kernel("meet"), (0, 0, parties), ADDRESSES, tasks, True, 0)
    return make_runner([Allocation((tasks, 3), np.dtype(np.int64), (24, 8)), None], [launch])


def meet(count):
    return meeting(count, count)([None, np.zeros(1, np.int64)], [])[0]


def allocate(allocation):
    return make_runner([allocation], [])([None], [])[0]


def run_script(script, **environment):
    imports = "import sys\nfrom opgen.runtime.cpu import native, threads\n"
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


@pytest.fixture(params=[pytest.param("extension", marks=needs_extension), "ctypes"])
def binding(request, monkeypatch):
    if request.param == "ctypes":
        monkeypatch.setattr(loader, "_runtime", None)
        monkeypatch.setattr(loader, "_python_headers", lambda: None)
        monkeypatch.setattr(threads, "_resize_pool", None)
    assert (native.make_dispatcher(print) is None) == (request.param == "ctypes")


@pytest.mark.usefixtures("binding")
class TestRunner:
    def test_launches_run_in_order_on_private_words(self):
        first = Launch(kernel("add"), (8, 0, 100), (*ADDRESSES, (2, 4)), 3, False, 0)
        second = Launch(kernel("add"), (0, 0, -1), ((0, 1), (1, 2), (2, 3)), 3, False, 0)
        runner = make_runner([None, int64s(3), int64s(3), None], [first, second])
        x, out = np.arange(4), np.zeros(3, np.int64)
        for given in (None, out):
            same, middle, last, unused = runner([x, None, given, None], [10])
            assert same is x and unused is None
            assert (middle.tolist(), last.tolist()) == ([111, 112, 113], [110, 111, 112])
        assert last is out

    def test_values_wrap(self):
        [words] = echoer(4)([None], [-1, 2**64 - 2, 2**64 + 3, np.int64(4), 5])
        assert words.tolist() == [-1, -2, 3, 4]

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
        array = allocate(Allocation(shape, np.dtype(dtype), strides))
        assert (type(array), array.shape, array.dtype) == (np.ndarray, shape, dtype)
        assert array.strides == strides or array.size == 0
        assert array.flags.owndata and array.flags.writeable
        assert array.flags.c_contiguous == (array.size <= 1)

    def test_mistakes_raise(self):
        x = np.arange(3)
        for arrays, values, error in [
            ([x], [0], ValueError),
            ([x, None], [], ValueError),
            ([[1, 2, 3], None], [0], TypeError),
            ([x, None], [0.5], TypeError),
        ]:
            with pytest.raises(error):
                adder(3)(arrays, values)
        with pytest.raises(ValueError, match="not dense"):
            allocate(Allocation((4,), x.dtype, (16,)))
        with pytest.raises(ValueError, match="out of range"):
            make_runner([], [Launch(kernel("add"), (0,), ((1, 0),), 1, False, 0)])

    def test_running_out_of_memory_raises(self):
        with pytest.raises(MemoryError):
            allocate(int64s(2**58))
        assert get_handler_name() == "default_allocator"
        with pytest.raises(MemoryError):
            make_runner([], [Launch(kernel("visit"), (), (), 2, True, 2**61)])([], [])

    @pytest.mark.parametrize("count", [1, 2, 7])
    def test_each_task_runs_once_with_its_own_scratch(self, count):
        threads.set_num_threads(count)
        for tasks, scratch in [(0, 1), (1, 1), (5, 3 << 20), (64, 100), (10007, 64)]:
            launch = Launch(kernel("visit"), (0, scratch), ((0, 0),), tasks, True, scratch)
            [visits] = make_runner([None], [launch] * 3)([np.zeros(tasks + 1, np.int64)], [])
            assert visits.tolist() == [3] * tasks + [0]

    @pytest.mark.parametrize("count", [7, 2])
    def test_every_thread_takes_part_and_workers_block_signals(self, count):
        threads.set_num_threads(count)
        blocks = {thread: blocked for thread, blocked, _ in meet(count).tolist()}
        assert blocks.pop(threading.get_ident()) == 0
        assert list(blocks.values()) == [1] * (count - 1)

    def test_concurrent_callers_and_resizing(self):
        runner, x = adder(40000, parallel=True), np.arange(40000)

        def work(offset):
            for turn in range(200):
                threads.set_num_threads(1 + turn % 6)
                assert np.array_equal(runner([x, None], [offset])[1], x + offset)

        with ThreadPoolExecutor(4) as executor:
            list(executor.map(work, range(4)))

    def test_a_child_forked_during_a_job_has_its_own_pool(self):
        threads.set_num_threads(2)
        present = np.zeros(1, np.int64)
        with ThreadPoolExecutor(1) as executor:
            job = executor.submit(meeting(2, parties=3), [None, present], [])
            while present[0] < 2:
                os.sched_yield()
            if (child := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    allocate(int64s(1 << 17)).fill(1)
                    os._exit(len(set(meet(2)[:, 0])))
                finally:
                    os._exit(99)
            present += 1
            assert job.result()[0][:, 2].tolist() == [3, 3]
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


class TestStartUp:
    def test_settings_need_no_compiler(self):
        script = """
native.release_memory()
print(native.pooled_bytes(), threads.get_num_threads())
threads.set_num_threads(5)
print(threads.get_num_threads())
"""
        assert run_script(script, CXX="missing", OPGEN_NUM_THREADS="3") == ["0", "3", "5"]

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
        run_script("native.prepare()", OPGEN_CACHE_DIR=str(tmp_path))
        script = """
sys.modules.update(subprocess=None, tempfile=None, shutil=None)
native.prepare()
print(native.make_runner([None], [])([None], []))
"""
        assert run_script(script, OPGEN_CACHE_DIR=str(tmp_path)) == ["[None]"]

    def test_headers_that_do_not_compile_lead_to_ctypes(self, tmp_path, monkeypatch):
        (tmp_path / "Python.h").write_text("#include <no/such/header.h>\n")
        monkeypatch.setattr(loader, "_python_headers", lambda: tmp_path)
        monkeypatch.setattr(loader, "_runtime", None)
        monkeypatch.setattr(threads, "_resize_pool", None)
        assert native.make_dispatcher(print) is None
        assert adder(2)([np.arange(2), None], [5])[1].tolist() == [5, 6]


@needs_extension
class TestAllocator:
    def test_only_large_outputs_use_the_handler(self):
        arrays = allocate(int64s(32767)), allocate(int64s(32768)), np.empty(32768)
        assert [get_handler_name(array) == "opgen" for array in arrays] == [False, True, False]

    def test_blocks_are_aligned_and_staggered(self):
        arrays = make_runner([int64s(1 << 19)] * 4, [])([None] * 4, [])
        offsets = {array.ctypes.data % 4096 for array in arrays}
        assert len(offsets) == 4 and all(offset % 64 == 0 for offset in offsets)

    def test_freed_blocks_are_reused_and_released(self):
        gc.collect()
        native.release_memory()
        page = allocate(int64s(1 << 20)).ctypes.data // 4096
        assert native.pooled_bytes() >= 8 << 20
        small, same = allocate(int64s(1 << 16)), allocate(int64s(1 << 20))
        assert same.ctypes.data // 4096 == page and native.pooled_bytes() == 0
        del small, same
        native.release_memory()
        assert native.pooled_bytes() == 0

    def test_the_cap(self):
        script = """
for count, size in (5, 1 << 20), (1, 4 << 20):
    native.make_runner([native.Allocation((size,), "u1", (1,))] * count, [])([None] * count, [])
    print(native.pooled_bytes() >> 20)
"""
        assert run_script(script, OPGEN_POOL_MB="3") == ["2", "2"]

    def test_resizing_keeps_the_data(self):
        array = adder(40000)([np.arange(40000), None], [0])[1]
        for size in (400000, 10):
            array.resize(size, refcheck=False)
            assert np.array_equal(array[:40000], np.arange(min(size, 40000)))

    def test_tracemalloc_sees_outputs(self):
        runner = make_runner([int64s(1 << 20)], [])
        tracemalloc.start()
        try:
            runner([None], [])
            now, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert now < 1 << 20 and peak >= 8 << 20


@needs_extension
class TestDispatcher:
    TAIL = (None, None, None)

    @pytest.fixture
    def dispatcher(self):
        return native.make_dispatcher(lambda *args: "miss")

    def remember(self, dispatcher, argument, number):
        dispatcher.remember((argument, *self.TAIL), echoer(1), [-1], [number], [], False, 0)

    def test_a_hit_runs_on_the_new_data_and_leaks_nothing(self, dispatcher):
        x = np.arange(3) * 2
        dispatcher.remember((7, x + 1, *self.TAIL), adder(3), [1, -1], [7], [], False, (1, -1, 0))
        references = sys.getrefcount(x), sys.getrefcount(x.dtype)
        y, nothing, same = dispatcher(7, x, *self.TAIL)
        assert (y.tolist(), nothing) == ([7, 9, 11], None) and same is x
        del y, same
        after = sys.getrefcount(x), sys.getrefcount(x.dtype)
        assert after == references

    def test_different_arguments_have_different_plans(self, dispatcher):
        x = np.zeros((2, 2), np.float32)
        unaligned = np.zeros(17, np.uint8)[1:].view(np.float32).reshape(2, 2)
        arguments = [x, x.T, x[:1], x.ravel(), x.view(np.int32), x.view(">f4"), unaligned]
        arguments += [x.astype(np.float16), x.astype(ml_dtypes.bfloat16), np.array(0.0)]
        arguments += [None, False, True, 0, 1, -1, 0.0, -0.0, 1.0, np.nan, "", "a", "a\0", "é" * 9]
        arguments += [(), [], (1,), [1], (1, 2), (2, 1)]
        for number, argument in enumerate(arguments):
            assert dispatcher(argument, *self.TAIL) == "miss"
            self.remember(dispatcher, argument, number)
        found = [dispatcher(argument, *self.TAIL)[0] for argument in arguments]
        assert found == list(range(len(arguments)))
        assert dispatcher(pickle.loads(pickle.dumps(x)), *self.TAIL)[0] == 0

    def test_other_arguments_are_never_remembered(self, dispatcher):
        arguments = [np.ma.zeros(2), np.zeros(2, "M8[s]"), np.float64(1), 2**70, 1j, "\ud800"]
        for argument in [*arguments, (1.0,), (True,), [[1]], [0] * 300, "a" * 3000]:
            self.remember(dispatcher, argument, 0)
            assert dispatcher(argument, *self.TAIL) == "miss"
        dispatcher.remember(([1], *self.TAIL), adder(1), [0, -1], [0], [], False, 1)
        assert dispatcher([1], *self.TAIL) == dispatcher() == "miss"

    def test_out_and_backend(self, dispatcher, monkeypatch):
        monkeypatch.delenv("OPGEN_BACKEND", raising=False)
        self.remember(dispatcher, 0, 1)
        dispatcher.remember((0, None, "cpu", None), echoer(1), [-1], [2], [], False, 0)
        assert dispatcher(0, np.zeros(1), None, None) == dispatcher(0, None, "cuda", None) == "miss"
        monkeypatch.setenv("OPGEN_BACKEND", "numpy")
        assert dispatcher(0, *self.TAIL) == "miss"
        assert dispatcher(0, None, "cpu", None)[0] == 2

    def test_out_is_written_unless_it_overlaps_in_a_new_way(self, dispatcher):
        memory = np.arange(9)
        x, y = memory[:3], memory[3:6]
        dispatcher.remember((x, y, None, None), adder(3), [0, 1], [7], [], False, 1)
        assert dispatcher(y, x, None, None) is x
        assert x.tolist() == [10, 11, 12]
        for out in (x, memory[2:5], (y,)):
            assert dispatcher(x, out, None, None) == "miss"

    def test_each_stream_takes_its_own_seed(self, dispatcher):
        dispatcher.remember(self.TAIL, echoer(3), [-1], [0, 5, 0], [2, 0], False, 0)
        assert dispatcher(None, None, seeds.Seeds([1, 2])).tolist() == [2, 5, 1]
        assert dispatcher(None, None, seeds.Seeds([1])) == dispatcher(None, None, (1, 2)) == "miss"

    @pytest.mark.parametrize("fresh", [False, True])
    def test_seeds(self, dispatcher, fresh):
        dispatcher.remember(self.TAIL, echoer(3), [-1], [0, 5, 0, 0], [2, 3, 0], fresh, 0)
        seeds.manual_seed(1)
        first, _, third, fourth = (seeds.next_seed() for _ in range(4))
        seeds.manual_seed(1)
        assert dispatcher(None, None, 2**64 - 1).tolist() == [-1, 5, -1]
        for seed in (-1, 2**64, True, 1.0, np.int64(1)):
            assert dispatcher(None, None, seed) == "miss"
        if fresh:
            assert dispatcher(*self.TAIL).view(np.uint64).tolist() == [third, 5, first]
        else:
            assert dispatcher(*self.TAIL) == "miss"
        assert seeds.next_seed() == (fourth if fresh else first)

    @pytest.mark.parametrize(
        ("sources", "positions", "results"),
        [([2], [], 0), ([], [], 0), ([-1], [1], 0), ([-1], [], 1), ([-1], [], (0, -2))],
    )
    def test_a_bad_index_is_refused(self, dispatcher, sources, positions, results):
        with pytest.raises(ValueError):
            dispatcher.remember((0, *self.TAIL), echoer(1), sources, [0], positions, True, results)

    def test_the_table_is_capped_and_keeps_what_is_used(self, dispatcher):
        self.remember(dispatcher, "hot", 1)
        self.remember(dispatcher, "hot", 2)
        for number in range(1500):
            assert dispatcher("hot", *self.TAIL)[0] == 2
            self.remember(dispatcher, number, number)
        kept = [n for n in range(1500) if not isinstance(dispatcher(n, *self.TAIL), str)]
        assert 200 < len(kept) < 1000 and kept[-1] == 1499

    def test_a_plan_may_be_evicted_while_it_runs(self, dispatcher):
        args = (present := np.zeros(1, np.int64), *self.TAIL)
        dispatcher.remember(args, meeting(1, parties=2), [-1, 0], [], [], False, 0)
        with ThreadPoolExecutor(1) as executor:
            call = executor.submit(dispatcher, *args)
            while present[0] < 1:
                os.sched_yield()
            for number in range(1500):
                self.remember(dispatcher, number, number)
            assert dispatcher(*args) == "miss"
            present += 1
            assert call.result()[0, 2] == 2

    def test_the_fallback_gets_the_arguments_and_its_cycle_is_collected(self):
        def fallback(*args):
            return args

        fallback.dispatcher = native.make_dispatcher(fallback)
        assert fallback.dispatcher(1, 2, 3, 4) == (1, 2, 3, 4)
        alive = weakref.ref(fallback)
        del fallback
        gc.collect()
        assert alive() is None
