"""A cache that is filled with a compiler, and then used in another place, without one."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opgen
from opgen.errors import BackendUnavailable, SettingError
from opgen.runtime import cache, compiler, processor
from opgen.runtime.native import features, loader

ROOT = Path(__file__).parents[2]
IS_X86 = os.uname().machine == "x86_64"
CPU = "x86-64-v2" if IS_X86 else "armv8-a"
x86_only = pytest.mark.skipif(not IS_X86, reason="it names x86 processors")

PRELUDE = """
import os, sys, warnings
sys.modules["ziglang"] = None
os.cpu_count = lambda: {cores}
import numpy as np
import opgen
from opgen import ops
from opgen.runtime import backends
from opgen.runtime.native import loader
x = np.linspace(-3, 3, 8 << 16, dtype="f").reshape(8, -1)
"""
# For 4 processors and for 64, the planner would cut these rows up in different ways.
CALLS = """
runs, run = [], backends.run
backends.run = lambda *arguments: runs.append(run(*arguments)) or runs[-1]
e = np.exp(x.astype(float))
for backend in (None, None, None, "cpu", "cpu"):
    assert np.allclose(ops.softmax(x, backend=backend), e / e.sum(-1, keepdims=True), 1e-5, 0)
assert len(runs) <= 2 and all(trail for _, trail in runs), "Python ran the calls, or NumPy did"
backends.run = run
"""


def python(script, folder, *, cores=4, through=(), **environment):
    command = [*through, sys.executable, "-W", "error::UserWarning", "-c"]
    command.append(PRELUDE.format(cores=cores) + script)
    settings = {"OPGEN_CACHE_DIR": str(folder), "OPGEN_CPU": CPU, "PYTHONPATH": str(ROOT)}
    settings |= {"PATH": "", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    done = subprocess.run(
        command, cwd=folder.parent, env=settings | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def listing(folder):
    return sorted(folder.rglob("*"))


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped") / "filled"
    python(CALLS, folder, PATH=os.environ["PATH"])
    return folder.rename(folder.with_name("moved"))


def test_it_serves_a_machine_that_has_nothing_in_the_same_place(warm, tmp_path):
    site, folder = tmp_path / "site", tmp_path / "cache"
    for name in ("opgen", "templates", "opdefs", "generated"):
        shutil.copytree(ROOT / name, site / name)
    (site / "numpy").symlink_to(Path(np.__file__).parent)
    (site / "numpy.libs").symlink_to(Path(np.__file__).parents[1] / "numpy.libs")
    shutil.copytree(warm, folder, copy_function=shutil.copy)
    before, through = listing(folder), []
    for path in (*before, folder):
        path.chmod(path.stat().st_mode & 0o555)
        if os.geteuid() == 0:  # Without its capabilities, root is a user like any other.
            os.chown(path, 4321, 4321)
            through = [shutil.which("setpriv"), "--bounding-set=-all", "--inh-caps=-all"]
    another_machine = f"""
from opgen.runtime import cache, compiler, processor
assert not cache.is_writable()
assert opgen.__file__.startswith({str(site)!r}) and np.get_include().startswith({str(site)!r})
sys.version, np.__version__ = "a later patch", "2.99.1"
loader._python_headers = lambda: None
compiler._libc_version = lambda known=compiler._libc_version(): known + "9"
processor._native_name = lambda: "native-another"
"""
    script = f"{another_machine}{CALLS}assert 'jinja2' not in sys.modules"
    python(script, folder, cores=64, through=through, PYTHONPATH=str(site))
    assert listing(folder) == before


def test_a_compiler_that_happens_to_be_there_is_not_started(warm, tmp_path):
    program(tmp_path / "bin" / "cc", f": > {tmp_path}/started")
    python(CALLS, warm, PATH=str(tmp_path / "bin"))
    assert not (tmp_path / "started").exists()


def test_a_missing_kernel_is_an_error_by_name_and_a_warning_by_default(warm):
    script = """
from opgen.runtime import executable
try:
    ops.elu(x, backend="cpu")
except opgen.BackendUnavailable as problem:
    print(repr(str(problem)))
plans, make = [], executable._compile
executable._compile = lambda *arguments: plans.append(1) or make(*arguments)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for alpha in (1.0, 1.0, 2.0):
        assert np.allclose(ops.elu(x, alpha), np.where(x > 0, x, alpha * np.expm1(x)))
    assert len(plans) == 1
    y = x.copy()
    assert ops.elu(y, out=y) is y and np.array_equal(y, ops.elu(x))
    assert np.allclose(ops.elu.each([x[0], x[1]])[1], np.expm1(x[1]))
    assert np.allclose(ops.softmax(x.astype(float)).sum(-1), 1)
for each in caught:
    print(each.filename, repr(str(each.message)))
"""
    error, *warned = python(script + CALLS, warm).splitlines()
    assert re.search(rf"elu: No C\+\+ compiler.*{warm} lacks .* for {CPU}\. To warm it", error)
    ops = [re.match(r"<string> .*`numpy` back end for the calls of (\w+)", w)[1] for w in warned]
    assert ops == ["elu", "softmax"]


def test_doctor_says_what_it_serves(warm):
    script = """
from opgen.tools import doctor
print(doctor.report())
os.environ["OPGEN_CPU"] = ""
print("----", doctor.report())
"""
    served, other = python(script, warm).split("----")
    count = re.search(r"\ncpu +works from the cache alone, with (\d) kernel\(s\)\. No C", served)[1]
    assert re.search(rf"\ncached +{count} cpu kernel\(s\) for {CPU}: softmax_forward", served)
    assert re.search(r"\ncpu +unavailable", other) and f"for {CPU}, not used here" in other


@x86_only
@pytest.mark.exhaustive
def test_on_emulated_processors(tmp_path):
    qemu = shutil.which("qemu-x86_64") or pytest.skip("needs qemu-user")
    call = """
try:
    print(np.allclose(ops.relu(x[0], backend="cpu"), np.maximum(x[0], 0)))
except opgen.BackendUnavailable as problem:
    print(problem)
"""

    def run(cpu, model=None, **environment):
        through = [qemu, "-cpu", model] if model else []
        return python(call, tmp_path / "cache", through=through, OPGEN_CPU=cpu, **environment)

    for cpu in ("", "x86-64-v3"):
        assert run(cpu, PATH=os.environ["PATH"]) == run(cpu) == "True\n"
    assert run("x86-64-v3", "Haswell") == "True\n"
    assert re.search(r"needs FMA.*AVX2.*this processor lacks", run("x86-64-v3", "IvyBridge"))
    assert "lacks this call's kernel for native-" in run("", "IvyBridge")


class TestLibraries:
    @pytest.fixture(autouse=True)
    def cold(self, tmp_path, monkeypatch):
        monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setattr(cache, "_private_folders", [])
        for name in ("OPGEN_CPU", "CXX", "CC"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setitem(sys.modules, "ziglang", None)
        features._lacking.cache_clear()

    @pytest.fixture
    def install(self, tmp_path, monkeypatch):
        """Leaves one compiler on the PATH, whose code gives `number`, if it compiles at all."""
        real, path = " ".join(compiler.find_compiler().command), os.environ["PATH"]

        def install(number, before=""):
            folder = tmp_path / f"bin{number}"
            program(folder / "cc", f'{before}\nPATH="{path}" exec {real} -DMAKER={number} "$@"')
            monkeypatch.setenv("PATH", str(folder))

        return install

    def path(self, *flags):
        source = '#include <stdlib.h>\nextern "C" int maker() { getenv("A"); return MAKER; }'
        return compiler.library(["maker"], lambda: source, flags)

    def maker(self, *flags):
        return ctypes.CDLL(str(self.path(*flags))).maker()

    def test_a_working_compiler_uses_its_own_builds_unless_the_cache_is_read_only(
        self, install, monkeypatch
    ):
        for number in (1, 2, 1):
            install(number)
            assert self.maker() == number
        monkeypatch.setattr(cache, "is_writable", lambda: False)
        install(3)
        assert self.maker() in (1, 2)
        monkeypatch.setenv("CXX", "cc")
        assert self.maker() == 3

    @pytest.mark.parametrize("fault", ["exit 1", 'case "$*" in *"-x c++"*) exit 1;; esac'])
    def test_a_compiler_that_cannot_build_it_borrows(self, install, fault):
        install(1)
        self.path("-I/here")
        install(2, fault)
        assert self.maker("-I/there") == 1
        with pytest.raises(BackendUnavailable, match=r"(?s)cannot compile C\+\+.*To warm it"):
            self.path("-DOTHER")

    def test_without_the_setting_it_is_for_this_processor_alone(self, install, monkeypatch):
        install(1)
        self.path()
        monkeypatch.setenv("PATH", "")
        assert self.maker() == 1
        monkeypatch.setattr(processor, "_native_name", lambda: "native-another")
        with pytest.raises(BackendUnavailable, match="lacks"):
            self.path()

    def test_a_build_for_a_newer_c_library_is_passed_over(self, install, monkeypatch):
        install(1)
        built = self.path()
        newer, count = re.subn(rb"GLIBC_2\.", b"GLIBC_9.", built.read_bytes())
        assert count
        built.unlink()
        (built.parent / f"{'0' * 32}-{cache._digest(newer)}.so").write_bytes(newer)
        monkeypatch.setenv("PATH", "")
        with pytest.raises(BackendUnavailable, match=r"does not load here.*GLIBC_9.*no newer"):
            self.path()
        install(2)
        self.path()
        monkeypatch.setenv("PATH", "")
        assert self.maker() == 2

    @pytest.mark.parametrize(
        ("setting", "message"),
        [
            ("pentium9", "OPGEN_CPU=pentium9 is no value of -march"),
            ("x86-64 -ffast-math", "must be a value of -march"),
            ("-march=x86-64", "must be a value of -march"),
            pytest.param("bdver2", "needs .*XOP.*, which this processor lacks", marks=x86_only),
        ],
    )
    def test_a_bad_setting_is_an_error_on_the_default_back_end_too(
        self, setting, message, monkeypatch
    ):
        monkeypatch.setattr(loader, "prepare", lambda: None)
        op = opgen.loads("inputs: [x]\noutputs: [y]\nforward: y = x * 4321")
        monkeypatch.setenv("OPGEN_CPU", setting)
        with pytest.raises(SettingError, match=message):
            op(np.ones(3))

    @x86_only
    def test_the_setting_decides_the_instructions(self, monkeypatch):
        source = "int avx2 =\n#ifdef __AVX2__\n1 +\n#endif\n0;"

        def has_avx2(cpu, *flags):
            monkeypatch.setenv("OPGEN_CPU", cpu)
            path = compiler.library([source], lambda: source, flags, "c")
            return ctypes.c_int.in_dll(ctypes.CDLL(str(path)), "avx2").value

        assert has_avx2("x86-64-v3", "-march=native") and not has_avx2("x86-64", "-march=native")
        monkeypatch.setenv("CXX", f"{compiler.find_compiler().command[0]} -march=haswell")
        assert has_avx2("") and not has_avx2("x86-64-v2")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("setting", "model", "lacking"),
    [
        ("armv8-a", "cortex-a53", []),
        ("neoverse-n1", "neoverse-n1", []),
        ("armv8.2-a+sve", "max", []),
        ("armv8.2-a+sve", "neoverse-n1", ["SVE"]),
        ("armv8.1-a", "cortex-a53", ["ATOMICS", "QRDMX"]),
    ],
)
def test_the_check_of_instructions_on_arm(setting, model, lacking, tmp_path):
    gcc, qemu = map(shutil.which, ("aarch64-linux-gnu-gcc", "qemu-aarch64"))
    if not (gcc and qemu):
        pytest.skip("needs a cross compiler and qemu-user")
    source = Path(features.__file__).with_suffix(".c")
    (tmp_path / "main.c").write_text(f"""#include <stdio.h>
#include "{source}"
extern const Need opgen_needs[];
int main(void) {{
  for (int i = 0; opgen_lacking(opgen_needs, i); i++) puts(opgen_lacking(opgen_needs, i));
}}""")
    option = processor._option(setting, "aarch64", [gcc])
    for words in ([option, "-DOPGEN_NEEDS", "-c", source], ["-static", "main.c", "features.o"]):
        subprocess.run([gcc, *words], cwd=tmp_path, check=True)
    printed = subprocess.check_output([qemu, "-cpu", model, tmp_path / "a.out"], text=True)
    assert printed.split() == lacking
