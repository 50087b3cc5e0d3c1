"""The file cache: hits, damage, races, forks and folders that cannot be used."""

import os
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs
import pytest

from opgen.runtime import cache

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_private_folders", [])
    return tmp_path / "cache"


def store(text, key=("key",), suffix=".txt"):
    return cache.fetch(key, suffix, lambda path: path.write_text(text))


def start(script):
    command = [sys.executable, "-c", "import os, sys\nfrom opgen.runtime import cache\n" + script]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True)


def finish(process):
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    return output.strip()


def test_a_hit_does_not_build(folder):
    assert cache.lookup(["key"], ".txt") is None
    path = store("first")
    assert path.is_relative_to(folder) and path.suffix == ".txt"
    assert store("second") == cache.lookup(["key"], ".txt") == path
    assert path.read_text() == "first"


def test_keys_and_suffixes_do_not_run_together():
    cases = [(["ab", "c"], ".x"), (["a", "bc"], ".x"), (["abc"], ".x"), (["abc"], ".y")]
    assert [store(str(case), *case).read_text() for case in cases] == list(map(str, cases))


@pytest.mark.parametrize("damaged", ["", "cont", "contenT", "content and more"])
@pytest.mark.parametrize("rebuilt", ["content", "other content"])
def test_a_damaged_entry_is_rebuilt_once(damaged, rebuilt):
    store("content").write_text(damaged)
    assert store(rebuilt).read_text() == rebuilt
    assert store("a third build").read_text() == rebuilt


def test_a_failed_build_leaves_no_file(folder):
    def build(path):
        path.write_text("half")
        raise OSError("interrupted")

    with pytest.raises(OSError, match="interrupted"):
        cache.fetch(["key"], ".txt", build)
    assert not any(path.is_file() for path in folder.rglob("*"))
    assert store("whole").read_text() == "whole"


def test_threads_share_one_build():
    barrier, builds = threading.Barrier(8), []

    def build(path):
        builds.append(path)
        path.write_text("built")

    def fetch(_):
        barrier.wait(60)
        return cache.fetch(["key"], ".txt", build).read_text()

    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(fetch, range(8))) == ["built"] * 8
    assert len(builds) == 1


def test_processes_that_all_miss_each_get_a_whole_file():
    script = """
def build(path):
    print("building", flush=True)
    sys.stdin.read()
    path.write_text(f"{os.getpid()} " * 10000)
words = cache.fetch(["key"], ".txt", build).read_text().split()
print(len(words), len(set(words)))
"""
    processes = [start(script) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["building\n"] * 8
    assert [finish(process) for process in processes] == ["10000 1"] * 8


def test_a_child_forked_during_a_build_can_build():
    script = """
import signal, threading
building, done = threading.Event(), threading.Event()
def slow(path):
    building.set(), done.wait(), path.write_text("parent")
threading.Thread(target=cache.fetch, args=(["key"], ".txt", slow)).start()
building.wait()
if os.fork() == 0:
    signal.alarm(30)
    print(cache.fetch(["key"], ".txt", lambda path: path.write_text("child")).read_text())
    sys.exit()
os.wait()
done.set()
"""
    assert finish(start(script)) == "child"


def test_an_unwritable_folder_gives_way_to_one_that_lasts_until_exit(folder):
    folder.write_text("a file is in the way, even for root")
    script = """
path = cache.fetch(["key"], ".txt", lambda path: path.write_text("built"))
if os.fork() == 0:
    sys.exit()
os.wait()
assert cache.fetch(["key"], ".txt", None) == path
assert path.parents[1].stat().st_mode & 0o077 == 0
print(path.parents[1])
"""
    assert not Path(finish(start(script))).exists()


@pytest.mark.skipif(not hasattr(os, "ST_NOEXEC"), reason="the system does not report noexec")
def test_a_noexec_folder_is_passed_over(folder, monkeypatch):
    store("cannot be loaded")

    def statvfs(path):
        return types.SimpleNamespace(f_flag=os.ST_NOEXEC if path == folder else 0)

    monkeypatch.setattr(os, "statvfs", statvfs)
    assert not store("can be loaded").is_relative_to(folder)


@pytest.mark.parametrize("xdg", ["", "/somewhere/else"])
def test_the_default_folder_is_the_platforms(xdg, monkeypatch):
    monkeypatch.delenv("OPGEN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert cache.cache_dir() == platformdirs.user_cache_path("opgen", appauthor=False)


def test_a_relative_folder_gives_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPGEN_CACHE_DIR", "here")
    assert store("text").is_relative_to(tmp_path / "here")
