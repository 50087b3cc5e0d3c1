"""A plan's kernels and the executor compile side by side, and a terminal hears of a long wait."""

import io
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import opgen
from opgen.errors import CompileError
from opgen.runtime import compiling, host, processes
from opgen.runtime.executable import Device, DeviceKind


@pytest.fixture(autouse=True)
def three_cpus(monkeypatch):
    monkeypatch.setattr(compiling, "cpu_count", lambda: 3)


def kernels(load, numbers):
    wanted = [([str(n)], lambda n=n: str(n)) for n in numbers]
    return Device(DeviceKind.CPU, load).kernels(wanted, "kernel")


def test_as_many_compile_at_once_as_there_are_cpus_and_each_only_once():
    meeting, built = threading.Barrier(3, timeout=60), []

    def load(key, source, name):
        built.append((number := int(source()), threading.get_ident()))
        meeting.wait()
        return number

    numbers = [1, 2, 1, 3, 4, 5, 6, 2]
    assert kernels(load, numbers) == numbers
    assert len(built) == 6 and len({thread for _, thread in built}) == 3


def test_cached_kernels_start_no_thread(monkeypatch):
    monkeypatch.delattr(threading, "Thread")
    assert kernels(lambda key, source, name: int(key[0]), range(5)) == list(range(5))


def test_another_threads_failure_reaches_the_caller_and_ends_the_work():
    caller, built = threading.current_thread(), []

    def load(key, source, name):
        built.append(source())
        if threading.current_thread() is not caller:
            raise CompileError("no good")
        for thread in threading.enumerate():
            if thread.name == "opgen-compile":
                thread.join()
        return 0

    with pytest.raises(CompileError, match="no good"):
        kernels(load, range(20))
    assert len(built) <= 3


def test_ctrl_c_ends_the_other_compilers(tmp_path):
    caller, helpers = threading.current_thread(), []

    def load(key, source, name):
        source()
        if threading.current_thread() is not caller:
            helpers.append(threading.current_thread())
            return processes.run(["sh", "-c", ": > started; sleep 600"], tmp_path, True)[0]
        while not ((tmp_path / "started").exists() and any(processes._lifelines.values())):
            threading.Event().wait(0.01)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kernels(load, range(2))
    helpers[0].join(60)
    assert not helpers[0].is_alive()


@pytest.mark.parametrize(
    ("is_terminal", "patience", "speaks"), [(True, 0, True), (False, 0, False), (True, 600, False)]
)
def test_only_a_terminal_hears_and_only_of_a_long_wait(monkeypatch, is_terminal, patience, speaks):
    stderr, compile_all = io.StringIO(), host.CPU.kernels
    stderr.isatty = lambda: is_terminal

    def slowly(*arguments):
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer) and not thread.interval:
                thread.join()
        return compile_all(*arguments)

    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(compiling, "PATIENCE", patience)
    monkeypatch.setattr(host.CPU, "kernels", slowly)
    op = opgen.loads("{name: twice, inputs: [x], outputs: [y], forward: y = x + x}")
    assert op(np.ones(2), backend="cpu").tolist() == [2, 2]
    assert stderr.getvalue().startswith("opgen: compiling twice;") == speaks


_HEAD_START = """
import threading
import numpy as np
import opgen
from opgen.runtime.native import loader

released, build = threading.Event(), loader._Recipe.build
loader._Recipe.build = lambda recipe: released.wait(120) and build(recipe)
op = opgen.loads('''
inputs: [x]
outputs: [y]
attrs: {c: {type: float}}
forward: |
  e = exp(x * log(c))
  y = e / sum(e, 0) / sum(e, 1) + (uniform() < 0.5)
backward: none
''')
x = np.linspace(0, 1, 60).reshape(3, 20)
first = op(x, 1.5, seed=7, backend="cpu")
assert loader.prepare() and not loader.loaded_extension()
np.testing.assert_allclose(first, op(x, 1.5, seed=7, backend="numpy"), 1e-13)
released.set()
"""


def test_a_first_call_does_not_wait_for_the_executor_but_the_process_does(tmp_path):
    is_cached = "from opgen.runtime.native import loader; assert not loader.prepare()"
    environment = os.environ | {"OPGEN_CACHE_DIR": str(tmp_path)}
    for script in (_HEAD_START, is_cached):
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
