"""`opgen build` and `opgen new`."""

import itertools
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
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
    assert "3 ops, 14 files written" in run("build")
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
    before, room, real = snapshot(), [None, None], Path.write_bytes

    def write_bytes(*args):
        if not room:
            raise OSError(28, "No space left on device")
        room.pop()
        return real(*args)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    write("twice", "y = 3 * x")
    assert "No space left" in run("build", status=1)
    assert snapshot() == before


def change_everything():
    write("twice", "y = 3 * x")
    write("more")
    Path("opdefs/alone.yaml").unlink()


def at_rename(monkeypatch, number, action):
    real, count = os.replace, itertools.count()

    def replace(*args):
        if next(count) == number:
            action()
        real(*args)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(Path, "replace", replace)


@pytest.mark.parametrize("number", [0, 4, 9])
@pytest.mark.parametrize("problem", [KeyboardInterrupt, PermissionError])
def test_a_failure_among_the_renames_undoes_them(monkeypatch, number, problem):
    def fail():
        raise problem

    run("build")
    before = snapshot()
    change_everything()
    at_rename(monkeypatch, number, fail)
    run("build", status=1)
    assert snapshot() == before


def test_ctrl_c_among_the_renames_waits_for_the_whole_package(monkeypatch):
    run("build")
    change_everything()
    at_rename(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert "Aborted" in run("build", status=1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert "up to date" in run("build", "--check")
    assert not list(Path("generated").rglob(".*"))


def test_a_later_build_sweeps_up_after_a_killed_one_but_not_after_a_live_one():
    script = """
import pathlib, sys
from opgen.cli import main
pathlib.Path.replace = lambda *_: (print(flush=True), sys.stdin.read())
main(["build"])
"""
    environment = os.environ | {"PYTHONPATH": str(Path(opgen.__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as build:
        build.stdout.readline()
        drafts = snapshot().keys()
        run("build")
        assert drafts and drafts < snapshot().keys()
        build.kill()
    signed = Path("generated/twice.py").read_text()
    for name, text in {".opgen-abcd1234.tmp": signed, ".opgen-my_notes.tmp": "mine"}.items():
        Path("generated", name).write_text(text)
        os.utime(Path("generated", name), (0, 0))
    assert "up to date" in run("build")
    assert [path.name for path in Path("generated").rglob(".*")] == [".opgen-my_notes.tmp"]


def put(name, text="inputs: [x]\noutputs: [y]\nforward: y = x\n"):
    Path("opdefs", name).parent.mkdir(parents=True, exist_ok=True)
    Path("opdefs", name).write_text(text, "utf-16" if "wide" in name else "utf-8")


@pytest.mark.parametrize("command", ["build", "list"])
def test_what_looks_like_an_opdef_and_is_not_read_is_named(command):
    strays = [
        "a.yaml.txt",
        "b.yml.bak",
        "c",
        "d.txt",
        "wide.txt",
        "twice.yaml.txt",
        "sub/e.yaml",
        "sub/sub/f.yml",
    ]
    quiet = ["README.md", "twice.yaml~", "twice.yaml.bak", "#twice.yaml#", ".g.yaml", ".git/h.yaml"]
    for name in [*strays, *quiet, "capitals.YAML"]:
        put(name)
    put("broken.yaml.txt", "[")
    put("json.json", '{"inputs": ["x"], "outputs": ["y"], "forward": "y = x"}')
    put("notes.txt", "forward: to do")
    put("sub/settings.yaml", "colour: red")
    os.mkfifo("opdefs/pipe")
    os.symlink("nowhere", "opdefs/link")
    output = run(command)
    named = re.findall(r"warning: opdefs/(\S+) is not read", output)
    assert sorted(named) == sorted([*strays, "broken.yaml.txt", "json.json"])
    assert "4 ops" in output or "capitals(x)" in output
    assert "hint: opdefs/a.yaml.txt is not read" in run("show", "a", status=1)


@pytest.mark.parametrize(
    ("words", "meant"),
    [("shadow", []), ("chekc", ["check"]), ("build --chek", ["--check"]), ("build --hex", [])],
)
def test_a_guess_at_a_command_or_an_option_is_right_or_absent(words, meant):
    guess = run(*words.split(), status=2).partition("Did you mean")[2]
    assert re.findall(r"[-\w]+", guess) == meant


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
