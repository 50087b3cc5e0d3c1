"""Compiles that are interrupted, killed or short of room."""

import ctypes
import errno
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from opgen import scratch
from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime import cache
from opgen.runtime.compiler import find_compiler
from opgen.runtime.cuda.nvcc import Nvcc

ROOT = Path(__file__).parents[2]
# Like a real driver, it has a temporary file and leaves the work to a child. Both hold the pipe.
ENDLESS = """#!/bin/sh
exec 4> "$PIPE"
touch "$TMPDIR/cc123.s"
sleep 60 &
echo >&4
wait
"""
COMPILES = {
    "host": "find_compiler().library(['key'], str, [])",
    "background": "loader.prepare(); sys.stdin.read()",
    "nvcc": "nvcc.Nvcc().cubin(['key'], str, 'sm_80')",
    "ptx": "nvcc.Nvcc().ptx('', 'sm_80')",
    "pycuda": "nvcc.PyCuda().cubin(['key'], str, 'sm_80')",
    "caught": "try: loader.prepare(); loader.load()\nexcept KeyboardInterrupt: sys.stdin.read()",
}
PRELUDE = """
import signal, sys
from opgen.runtime.compiler import find_compiler
from opgen.runtime.cuda import nvcc
from opgen.runtime.native import loader
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(cache, "_private_folders", [])
    monkeypatch.setattr(cache, "_swept", set())


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


def litter(tmp_path):
    return {*tmp_path.glob("cache/**/building-*"), *tmp_path.glob("tmp/*")}


def later_run():
    cache._swept.clear()
    cache.fetch([os.urandom(8).hex()], ".txt", Path.touch)


@pytest.fixture
def compiling(tmp_path):
    """Starts a Python that compiles for ever. Gives it, and a wait for the compiler's end."""
    os.mkfifo(tmp_path / "pipe")
    pipe, started = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), []

    def read():
        assert select.select([pipe], [], [], 30)[0]
        return os.read(pipe, 100)

    def start(how):
        compiler = script(tmp_path / "bin" / "nvcc", ENDLESS)
        settings = {"CXX": compiler, "CUDA_HOME": str(tmp_path), "PIPE": str(tmp_path / "pipe")}
        command = [sys.executable, "-c", PRELUDE + COMPILES[how]]
        started.append(
            subprocess.Popen(command, cwd=ROOT, env=os.environ | settings, stdin=subprocess.PIPE)
        )
        assert read() == b"\n"
        return started[0], lambda: read() == b""

    yield start
    for python in started:
        python.kill()
        python.communicate()
    os.close(pipe)


@pytest.mark.parametrize(
    "how", [pytest.param(how, marks=[pytest.mark.peers] * (how == "pycuda")) for how in COMPILES]
)
def test_sigint_to_python_alone_ends_the_compilers_whole_tree(how, compiling, tmp_path):
    if how == "pycuda":
        pytest.importorskip("pycuda")
    python, ends = compiling(how)
    python.send_signal(signal.SIGINT)
    assert ends()
    python.communicate(timeout=30)
    assert not litter(tmp_path)


@pytest.mark.parametrize("how", ["host", "ptx"])
def test_a_killed_compile_ends_and_only_then_is_swept(how, compiling, tmp_path):
    python, ends = compiling(how)
    (folder,) = litter(tmp_path)
    os.utime(folder, (0, 0))
    later_run()
    assert (folder / "cc123.s").exists()
    python.kill()
    python.wait()
    assert ends()
    os.utime(folder)
    later_run()
    assert not litter(tmp_path)


def test_without_a_lock_of_this_system_only_old_folders_of_our_naming_are_swept(tmp_path):
    names = ["building-" + "0" * 16, "building-" + "1" * 16, "building-site"]
    old, young, foreign = (tmp_path / "cache" / ("e" * 32) / name for name in names)
    for folder in (old, young, foreign):
        folder.mkdir(parents=True)
    (young / "lock-of-another-host").touch()
    link = old.with_name("building-" + "2" * 16)
    link.symlink_to(foreign)
    for path in (old, foreign, link):
        os.utime(path, (0, 0), follow_symlinks=False)
    later_run()
    assert litter(tmp_path) >= {young, foreign} and not old.exists()


def fill(monkeypatch, owner, name, full, code=errno.ENOSPC):
    """Makes a function fail on the paths inside the folder `full`."""
    real = getattr(owner, name)

    def function(path, *args, **options):
        if Path(path).is_relative_to(full):
            raise OSError(code, os.strerror(code))
        return real(path, *args, **options)

    monkeypatch.setattr(owner, name, function)


def library(source="int answer(void) { return 42; }"):
    return find_compiler().library(["answer"], lambda: source, [], "c")


@pytest.mark.parametrize(
    ("owner", "name"),
    [(Path, "mkdir"), (scratch.os, "open"), (Path, "write_text"), (os, "replace")],
    ids=["folder", "lock", "source", "rename"],
)
def test_a_cache_that_refuses_any_write_gives_way(owner, name, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fill(patch, owner, name, tmp_path / "cache", errno.EDQUOT)
        path = library()
    assert path.is_relative_to(tmp_path / "tmp") and ctypes.CDLL(str(path)).answer() == 42
    assert library(source=None) == path


def test_so_does_one_where_only_the_compiler_cannot_write(tmp_path, monkeypatch):
    real = " ".join(find_compiler().command)
    text = f'#!/bin/sh\ncase "$*" in *{tmp_path}/cache/*) exit 1;; esac\nexec {real} "$@"\n'
    monkeypatch.setenv("CXX", script(tmp_path / "c++", text))
    assert ctypes.CDLL(str(library())).answer() == 42


def test_what_nvcc_wrote_on_a_full_disk_is_not_trusted(tmp_path, monkeypatch):
    script(tmp_path / "bin" / "nvcc", "#!/bin/sh\npwd > kernel.cubin\n")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    fill(monkeypatch, scratch, "require_room", tmp_path / "cache")
    assert Path(Nvcc().cubin(["key"], str, "sm_80").decode()).is_relative_to(tmp_path / "tmp")


def test_with_no_room_anywhere_the_error_says_so(tmp_path, monkeypatch):
    def build(_):
        raise CompileError("status 1, and an empty log")

    fill(monkeypatch, Path, "open", tmp_path)
    with pytest.raises(BackendUnavailable, match=r"No space left.*OPGEN_CACHE_DIR"):
        cache.fetch(["key"], ".so", build)
