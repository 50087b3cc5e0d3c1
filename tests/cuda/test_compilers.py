"""Choosing a CUDA compiler, and what each gives. None of this needs a driver."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from small_kernels import BLOCK_SUM, DOUBLE, kernel_text
from standin import ROOT

from opgen.errors import BackendUnavailable, CompileError
from opgen.runtime.cuda import compilers, nvcc, nvrtc
from opgen.runtime.cuda.compilers import find_cuda_compiler, find_ptx_compiler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's wheels need Linux")

INSTALL = re.escape('pip install "opgen[nvrtc]"')


@pytest.fixture(autouse=True)
def fresh(monkeypatch, tmp_path):
    monkeypatch.delenv("OPGEN_CUDA_COMPILER", raising=False)
    monkeypatch.setenv("OPGEN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(params=["nvrtc", pytest.param("pycuda", marks=pytest.mark.peers)])
def compiler(request, monkeypatch):
    if request.param == "pycuda":
        pytest.importorskip("pycuda")
    monkeypatch.setenv("OPGEN_CUDA_COMPILER", request.param)
    found = find_cuda_compiler()
    assert found.name == request.param
    return found


@pytest.fixture
def hide(monkeypatch):
    """Make it seem that the named tools are not installed, and that PyCUDA is unless named."""

    def hide(*tools):
        pycuda = type(sys)("pycuda")
        pycuda.VERSION_TEXT = "2026.1"
        monkeypatch.setitem(sys.modules, "pycuda", None if "pycuda" in tools else pycuda)
        if "nvcc" in tools:
            monkeypatch.setattr(nvcc, "_candidates", list)
        if "nvrtc" in tools:
            monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
            monkeypatch.setattr(compilers, "find_nvrtc", nvrtc.Nvrtc)

    return hide


def is_machine_code(image):
    return image.startswith(b"\x7fELF") and int.from_bytes(image[18:20], "little") == 190


@pytest.mark.parametrize(
    ("hidden", "expected"),
    [([], "pycuda"), (["nvrtc"], "pycuda"), (["pycuda"], "nvrtc"), (["nvcc"], "nvrtc")],
)
def test_the_default(hidden, expected, hide):
    hide(*hidden)
    assert find_cuda_compiler().name == find_ptx_compiler().name == expected


@pytest.mark.parametrize(
    ("name", "hidden", "message"),
    [
        ("nvrtc", ["nvrtc"], f"NVRTC is not installed.*{INSTALL}"),
        ("pycuda", ["pycuda"], f"PyCUDA is not installed.*{INSTALL}"),
        ("pycuda", ["nvcc"], f"nvcc was not found.*{INSTALL}"),
        ("clang", [], "OPGEN_CUDA_COMPILER must be pycuda or nvrtc, not 'clang'"),
        ("", ["nvcc", "nvrtc"], INSTALL),
    ],
)
@pytest.mark.parametrize("find", [find_cuda_compiler, find_ptx_compiler])
def test_a_missing_compiler_is_not_replaced(find, name, hidden, message, hide, monkeypatch):
    hide(*hidden)
    monkeypatch.setenv("OPGEN_CUDA_COMPILER", name)
    with pytest.raises(BackendUnavailable, match=message):
        find()


def test_a_bare_nvcc_gives_ptx_only(hide):
    hide("pycuda", "nvrtc")
    with pytest.raises(BackendUnavailable, match=INSTALL):
        find_cuda_compiler()
    assert ".entry probe(" in find_ptx_compiler().ptx(DOUBLE, "sm_80")


def test_the_description_names_the_version_and_the_file(compiler):
    found = re.fullmatch(r"(PyCUDA|NVRTC) \d+\.\d+\S* (?:with |\()(/.*?)\)?", compiler.description)
    assert found[1].lower() == compiler.name and os.path.isfile(found[2])


def test_a_cubin_is_cached_by_key_and_arch(compiler, monkeypatch):
    monkeypatch.setattr(nvcc.Nvcc, "_commands", lambda *_: [])  # PyCUDA must do without a bare nvcc
    asked = []

    def cubin(key, arch):
        return compiler.cubin([key], lambda: asked.append((key, arch)) or BLOCK_SUM, arch)

    first = cubin("a", "sm_80")
    assert is_machine_code(first) and cubin("a", "sm_80") == first != cubin("a", "sm_90")
    cubin("b", "sm_80")
    assert asked == [("a", "sm_80"), ("a", "sm_90"), ("b", "sm_80")]


def test_an_error_holds_the_log(compiler):
    with pytest.raises(CompileError, match=r'kernel\.cu\(8\).*"undeclared_name" is undefined'):
        compiler.cubin(["bad"], lambda: kernel_text("undeclared_name();"), "sm_80")
    with pytest.raises(ValueError, match=r"does not know the arch sm_91; it has .*sm_90"):
        compiler.ptx(DOUBLE, "sm_91")


def test_arithmetic_is_neither_contracted_nor_approximated(compiler):
    ptx = compiler.ptx(kernel_text("p.y[i] = sqrtf(p.x[0] * p.x[1] + p.x[2]) / p.x[3];"), "sm_90")
    assert re.findall(r"^\t(\S+)\.f32\s+%f\d+, %f", ptx, re.M) == [
        "mul.rn",
        "add.rn",
        "sqrt.rn",
        "div.rn",
    ]
    assert ".target sm_90\n" in ptx and "\0" not in ptx


def test_a_gpu_that_nvrtc_does_not_know_gets_the_ptx_of_an_earlier_one():
    from cuda.bindings.nvrtc import nvrtcGetSupportedArchs

    compiler = nvrtc.find_nvrtc()
    for arch, expected in [("sm_990", max(nvrtcGetSupportedArchs()[1])), ("sm_85", 80)]:
        image = compiler.cubin(["double"], lambda: DOUBLE, arch)
        assert f".target sm_{expected}\n".encode() in image and image.endswith(b"\0")
    with pytest.raises(BackendUnavailable, match="and later, and this GPU is sm_30"):
        compiler.cubin(["double"], lambda: DOUBLE, "sm_30")


def test_the_headers_are_part_of_nvrtcs_cache_key(tmp_path, monkeypatch):
    assert is_machine_code(nvrtc.Nvrtc().cubin(["double"], lambda: DOUBLE, "sm_80"))
    headers = shutil.copytree(ROOT / "templates" / "cuda" / "nvrtc", tmp_path / "headers")
    (headers / "cuda_bf16.h").write_text("#error changed\n")
    monkeypatch.setattr(nvrtc, "_HEADERS", headers)
    with pytest.raises(CompileError, match="changed"):
        nvrtc.Nvrtc().cubin(["double"], lambda: DOUBLE, "sm_80")


def test_nvrtc_needs_no_other_tool(tmp_path):
    code = """
import sys
sys.modules["pycuda"] = None
import opgen
print(opgen.show(opgen.ops.gelu, target="ptx"))
assert "libcuda.so" not in open("/proc/self/maps").read()
"""
    bare = {"PATH": str(tmp_path), "CXX": "missing", "OPGEN_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=bare, capture_output=True, text=True
    )
    assert done.returncode == 0 and ".entry gelu_forward_kernel(" in done.stdout, done.stderr


def test_nvcc_is_sought_in_cuda_home_then_wheels_then_path(tmp_path, monkeypatch):
    places = [tmp_path / name / "bin" / "nvcc" for name in ("home", "site/nvidia/cu13", "path")]
    for place in places:
        place.parent.mkdir(parents=True)
        place.touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(places[2].parent))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    for place in places:
        assert nvcc.find_nvcc() == place
        place.unlink()
    with pytest.raises(BackendUnavailable, match=r"pip install 'nvidia-cuda-nvcc==13\.0"):
        nvcc.find_nvcc()


def test_the_real_nvcc_compiles_what_the_simulator_runs():
    try:
        nvcc.find_nvcc()
    except BackendUnavailable as error:
        pytest.skip(str(error))
    cubin = nvcc.Nvcc().compile(BLOCK_SUM, "sm_80", "cubin")
    machine_is_cuda = int.from_bytes(cubin[18:20], "little") == 190
    assert cubin.startswith(b"\x7fELF") and machine_is_cuda
    with pytest.raises(CompileError, match="undeclared_name"):
        nvcc.Nvcc().compile(kernel_text("undeclared_name();"), "sm_80", "cubin")
