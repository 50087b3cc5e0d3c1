"""Choosing a compiler, and building libraries with it."""

import ctypes
import os
import shlex
import shutil
import sys
import types

import pytest

from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime import compiler, processes
from opgen.runtime.compiler import find_compiler

ANSWER = 'extern "C" int answer() { return ANSWER; }'


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leave the machine with no compiler, and return a function that adds a pretend one."""
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)

    def install(name, script=""):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    return install


def answer(number, source=lambda: ANSWER):
    path = find_compiler().library(["answer"], source, [f"-DANSWER={number}", "-march=native"])
    return ctypes.CDLL(str(path)).answer()


def test_flags_are_part_of_the_key():
    assert (answer(1), answer(2)) == (1, 2)


def test_a_hit_needs_neither_source_nor_process(monkeypatch):
    answer(3)
    monkeypatch.delattr(processes, "run")
    assert answer(3, source=None) == 3


def test_c_is_compiled_as_c_with_libm():
    source = "double cbrt(double); double root(double new) { return cbrt(new); }"
    root = ctypes.CDLL(str(find_compiler().library(["root"], lambda: source, [], "c"))).root
    root.restype = ctypes.c_double
    assert root(ctypes.c_double(8)) == 2


def test_bad_source_reports_the_compilers_output():
    with pytest.raises(CompileError, match="undeclared_name"):
        answer(0, lambda: "int f() { return undeclared_name; }")


def test_a_setting_may_hold_a_wrapper_and_arguments(monkeypatch):
    words = [shutil.which("env"), *find_compiler().command, "-DEXTRA=40"]
    monkeypatch.setenv("CXX", shlex.join(words))
    assert answer("EXTRA+2") == 42


def test_the_order_of_preference(install, monkeypatch, tmp_path):
    with pytest.raises(BackendUnavailable, match="pip install ziglang"):
        find_compiler()
    monkeypatch.delitem(sys.modules, "ziglang")
    install("ziglang/__init__.py")
    zig = install("ziglang/zig")
    monkeypatch.syspath_prepend(tmp_path)
    assert find_compiler().command[:2] == (zig, "cc")
    for name in ("clang", "gcc", "cc", "clang++", "g++", "c++"):
        assert (install(name),) == find_compiler().command
    for variable in ("CC", "CXX"):
        monkeypatch.setenv(variable, install(f"with space/{variable}"))
        assert find_compiler().command == (os.environ[variable],)


@pytest.mark.parametrize("variable", ["CC", "CXX"])
@pytest.mark.parametrize("setting", ["missing -O2", "'unclosed"])
def test_a_wrong_setting_is_not_searched_around(install, monkeypatch, variable, setting):
    install("c++")
    monkeypatch.setenv(variable, setting)
    with pytest.raises(BackendUnavailable, match=variable):
        find_compiler()


@pytest.mark.parametrize(
    ("script", "message"), [("echo out of order; exit 1", "out of order"), ("", "no library")]
)
def test_a_compiler_that_builds_nothing_is_unavailable(install, script, message):
    install("c++", script)
    with pytest.raises(BackendUnavailable, match=message):
        answer(0)


def test_identity_follows_a_wrapped_compiler_and_the_cpu(install, monkeypatch):
    install("ccache")
    install("g++")
    monkeypatch.setenv("CXX", "ccache g++")
    original = find_compiler().identity
    install("g++", "a later release")
    upgraded = find_compiler().identity
    monkeypatch.setattr(compiler, "_describe_cpu", lambda: "another CPU")
    assert len({original, upgraded, find_compiler().identity}) == 3


@pytest.mark.parametrize(("machine", "flag"), [("x86_64", "-march"), ("arm64", "-mcpu")])
def test_native_is_spelt_for_the_machine(install, monkeypatch, machine, flag):
    install("c++")
    with monkeypatch.context() as patch:
        found = find_compiler()
        patch.setattr(os, "uname", lambda: types.SimpleNamespace(machine=machine))
        patch.setattr(processes, "run", lambda command, _: pytest.fail(shlex.join(command)))
        with pytest.raises(pytest.fail.Exception, match=f"{flag}=native"):
            found.library([], str, ["-march=native"])
