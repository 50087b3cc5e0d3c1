"""`opgen build` and `opgen new`."""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import opgen
from opgen import resources
from opgen.cli import main


def write(name, formula="y = 2 * x"):
    Path("opdefs", f"{name}.yaml").write_text(f"inputs: [x]\noutputs: [y]\nforward: {formula}\n")


def run(*args, status=0):
    result = CliRunner().invoke(main, args, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def snapshot(folder="generated"):
    """Each file's bytes, and its inode, which a rewrite changes."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {p.relative_to(folder).as_posix(): (p.read_bytes(), p.stat().st_ino) for p in files}


def files_of(name):
    return {f"{name}.py", f"cpu/{name}.cpp", f"cuda/{name}.cu"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("opdefs").mkdir()
    write("twice")
    write("caller", "y = twice(x) + 1")
    write("alone", "y = sin(x)")


def test_the_output_depends_on_neither_the_hash_seed_nor_the_folder():
    for name in ("cross_entropy", "dropout_nd", "dropout_add_layer_norm", "rope"):
        shutil.copy(resources.OPDEFS / f"{name}.yaml", "opdefs")
    built = []
    for seed, opdefs in (("1", "opdefs"), ("2", Path("opdefs").resolve())):
        command = [sys.executable, "-m", "opgen", "build", opdefs, "-o", f"out{seed}/ops"]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
        built.append({name: data for name, (data, _) in snapshot(f"out{seed}/ops").items()})
    assert built[0] == built[1]


def test_only_what_changed_is_rewritten():
    assert "3 ops, 12 files written" in run("build")
    before = snapshot()
    assert "up to date" in run("build")
    write("twice", "y = 3 * x")
    run("build")
    changed = {name for name, state in snapshot().items() if state != before[name]}
    assert changed == files_of("twice") | files_of("caller")


@pytest.mark.parametrize("name", ["gone", "δ", "long" * 45], ids=["plain", "greek", "long"])
def test_a_deleted_opdefs_files_go_and_foreign_files_stay(name):
    write(name)
    run("build")
    for foreign in ("notes.py", "cpu/mine.cpp"):
        Path("generated", foreign).write_text("mine")
    shutil.copy("generated/twice.py", "generated/my_copy.py")
    before = snapshot()
    Path("opdefs", f"{name}.yaml").unlink()
    assert "3 removed" in run("build")
    assert before.keys() - snapshot().keys() == files_of(name)
    assert name not in Path("generated/__init__.py").read_text()


@pytest.mark.parametrize("name", ["twice.py", "__init__.py", "cuda"])
def test_a_foreign_file_is_never_overwritten(name):
    Path("generated").mkdir()
    Path("generated", name).write_text("mine")
    before = snapshot()
    assert f"{name} is in the way" in run("build", status=1)
    assert snapshot() == before


def test_all_broken_files_are_reported_and_nothing_changes():
    run("build")
    before = snapshot()
    write("alone", "y = cos(x)")
    write("twice", "y = x ^ 2")
    write("typo", "y = expp(x)")
    Path("opdefs/yaml.yml").write_text("inputs: [x")
    report = run("build", status=1)
    for place in ("twice.yaml:3:16: ", "typo.yaml:3:14: ", "yaml.yml:1:"):
        assert report.count(f"opdefs/{place}") == 1
    assert snapshot() == before


def test_a_full_disk_changes_nothing(monkeypatch):
    run("build")
    before, room, real = snapshot(), [None, None], tempfile.mkstemp

    def mkstemp(*args):
        if not room:
            raise OSError(28, "No space left on device")
        room.pop()
        return real(*args)

    monkeypatch.setattr(tempfile, "mkstemp", mkstemp)
    write("twice", "y = 3 * x")
    assert "No space left" in run("build", status=1)
    assert snapshot() == before


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: write("alone", "y = cos(x)"),
        lambda: Path("opdefs/alone.yaml").unlink(),
        lambda: Path("generated/cuda/alone.cu").unlink(),
    ],
)
def test_check_writes_nothing_and_fails_when_stale(spoil):
    run("build", "--check", status=1)
    assert not Path("generated").exists()
    run("build")
    run("build", "--check")
    spoil()
    before = snapshot()
    assert "stale: generated/cuda/alone.cu" in run("build", "--check", status=1)
    assert snapshot() == before


def test_an_empty_folder_gives_an_empty_package_and_a_missing_one_an_error():
    assert "no folder empty" in run("build", "empty", status=1)
    Path("empty").mkdir()
    assert "0 ops" in run("build", "empty")
    assert runpy.run_path("generated/__init__.py")["__all__"] == []


@pytest.mark.parametrize("name", ["snake", "null", "sin", "α"])
def test_new_writes_an_opdef_that_works(name):
    shutil.rmtree("opdefs")
    run("new", name)
    function = opgen.load(f"opdefs/{name}.yaml")
    assert (function.__name__, function.grad(0.0, 1.0, backend="numpy")) == (name, 1)


@pytest.mark.parametrize(
    "name", ["twice", "Twice", "twice_grad", "class", "a-b", "../up", "_x", ""]
)
def test_new_refuses_a_name_that_would_not_build(name):
    before = snapshot(".")
    assert run("new", name, status=1).startswith("Error: ")
    assert snapshot(".") == before
