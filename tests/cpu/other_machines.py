"""Commands that build and run programs for other processors, and a second toolchain.

.ci/run installs the cross compiler and qemu, and `make test-all` installs ziglang. A function skips
the test that calls it if its tool is missing, so mark such tests `exhaustive`.
"""

import platform
import shutil
import sys
from pathlib import Path

import pytest

# qemu's processors, by the best vectors that each has. It cannot emulate AVX-512.
X86_CPUS = {
    "sse2": "qemu64,-pni",
    # qemu would warn about each of these features, which no program can use.
    "avx2": "Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid",
}


def _program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def aarch64_cc():
    return _program("aarch64-linux-gnu-gcc")


def aarch64_cxx():
    return _program("aarch64-linux-gnu-g++")


def on_aarch64():
    """What goes before an aarch64 program and its arguments. The processor is a plain Armv8.0."""
    return [_program("qemu-aarch64"), "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu"]


def on_x86_64(vectors):
    """The same for an x86-64 program, which dies of any instruction beyond `vectors`."""
    if platform.machine() != "x86_64":
        pytest.skip("needs the libraries of x86-64")
    return [_program("qemu-x86_64"), "-cpu", X86_CPUS[vectors]]


def ziglang_folder():
    """On PYTHONPATH, it lets opgen find ziglang. Other tests rely on its absence from the venv."""
    folder = Path(sys.prefix, "zig")
    return folder if (folder / "ziglang").is_dir() else pytest.skip("needs ziglang")


def zig():
    """The program, whose subcommands `cc` and `c++` are compilers."""
    return str(ziglang_folder() / "ziglang" / "zig")
