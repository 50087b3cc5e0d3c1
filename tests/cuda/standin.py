"""Run a command on the stand-in CUDA driver, where cuda.bindings and PyCUDA work without a GPU.

    python tests/cuda/standin.py python -m pytest tests

From Python, pass `environment()` to a subprocess. Inside one, OPGEN_STANDIN_DRIVER is set, and
`counters()` tells what the driver has been asked to do.

Both of opgen's CUDA compilers work there: a stand-in nvcc, and a stand-in NVRTC where the real one
is installed, give the simulator's host libraries as cubins. They use the host compiler that
`environment()` found, whatever CXX, CC and PATH the subprocess is given.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
ARCH = "sm_99"
COUNTERS = (
    "syncs",
    "copies",
    "copied_bytes",
    "launches",
    "events",
    "allocations",
    "frees",
    "modules",
)
# Starting Python takes longer than the rest of a warm build, so `_nvcc` leaves a link to each
# library, under the digest of its text.
NVCC = """\
#!/bin/sh
export CXX="$OPGEN_STANDIN_CXX" PATH="$OPGEN_STANDIN_PATH"
case " $* " in *" --ptx "*) ;; *" -arch={arch} "*)
  for source; do :; done
  digest=$(sha256sum <"$source")
  export OPGEN_STANDIN_LINK="${{0%/*}}/../built/${{digest%% *}}$OPGEN_SIM_SANITIZE"
  cp "$OPGEN_STANDIN_LINK" "${{source%.cu}}.cubin" 2>/dev/null && exit
esac
exec {python} --nvcc "$@"
"""


def missing():
    """Return why the stand-in cannot run here, or None if it can."""
    if sys.platform != "linux":
        return "the stand-in driver needs Linux"
    return None


def environment():
    """Return this process's environment, changed so that CUDA means the stand-in."""
    from opgen.runtime.compiler import find_compiler

    toolkit = _toolkit()
    changed = {
        **os.environ,
        "CUDA_HOME": str(toolkit),
        "OPGEN_STANDIN_DRIVER": "1",
        "OPGEN_STANDIN_CXX": shlex.join(find_compiler().command),
        "OPGEN_STANDIN_PATH": os.pathsep.join(os.get_exec_path()),
    }
    changed.pop("CUDA_VISIBLE_DEVICES", None)
    for name, folder in (("LD_LIBRARY_PATH", toolkit / "lib"), ("PYTHONPATH", ROOT)):
        changed[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
    if "OPGEN_STANDIN_NVRTC" not in changed and (nvrtc := _real_nvrtc()):
        changed["OPGEN_STANDIN_NVRTC"] = nvrtc
        # A sanitizer's library must stay first.
        preloaded = [os.environ.get("LD_PRELOAD"), str(toolkit / "lib" / "standin_nvrtc.so")]
        changed["LD_PRELOAD"] = " ".join(filter(None, preloaded))
    return changed


def counters():
    """Return how often the driver has done each thing in COUNTERS. CUDA must have started."""
    return {name: library().standin_counter(name.encode()) for name in COUNTERS}


@functools.cache
def library():
    driver = ctypes.CDLL("libcuda.so.1")
    driver.standin_counter.restype = ctypes.c_long
    return driver


def _real_nvrtc():
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return load_nvidia_dynamic_lib("nvrtc").abs_path
    except (ImportError, RuntimeError):
        return None


def _driver_source():
    source = (HERE / "standin_driver.cpp").read_text()
    if (pycuda := importlib.util.find_spec("pycuda")) is None:
        return source
    (package,) = pycuda.submodule_search_locations
    binary = next(Path(package).glob("_driver*.so")).read_bytes()
    imported = {name.decode() for name in re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", binary)}
    stubs = [
        f'EXPORT int {name}() {{ fputs("stand-in driver: no {name}\\n", stderr); return 801; }}'
        for name in sorted(imported - set(re.findall(r"\bcu[A-Z]\w+", source)))
    ]
    return "\n".join([source, *stubs, ""])


def _toolkit():
    """Return a folder with the stand-ins in lib and bin. It is stable, so cubins stay cached."""
    from opgen.resources import TEMPLATES
    from opgen.runtime.cache import cache_dir
    from opgen.runtime.compiler import find_compiler
    from opgen.runtime.cuda import simulator

    shim = TEMPLATES / "cuda" / "sim"
    source = _driver_source()
    included = [HERE / "standin_model.h", *sorted(shim.iterdir())]
    parts = [source, *(path.read_text() for path in included)]
    flags = ["-std=c++17", "-O2", "-w", "-fvisibility=hidden", f"-I{shim}", f"-I{HERE}"]
    flags += ["-Wl,-soname,libcuda.so.1", "-Wl,--no-as-needed", "-lstdc++", "-ldl", "-pthread"]
    driver = find_compiler().library(["stand-in driver", *parts], lambda: source, flags)

    text = (HERE / "standin_nvrtc.c").read_text()
    # Every release of cuda.pathfinder looks for this name among the loaded libraries.
    flags = ["-O1", "-w", "-Wl,-soname,libnvrtc.so.12", "-Wl,--as-needed", "-ldl", "-pthread"]
    nvrtc = find_compiler().library(["stand-in NVRTC", text], lambda: text, flags, "c")

    script = NVCC.format(arch=ARCH, python=shlex.join([sys.executable, __file__]))
    builder = Path(simulator.__file__).read_text()
    digest = hashlib.sha256(f"{driver} {nvrtc} {script} {builder}".encode()).hexdigest()[:16]
    toolkit = cache_dir() / f"standin-{digest}"
    if not toolkit.is_dir():
        with tempfile.TemporaryDirectory(dir=cache_dir()) as scratch:
            draft = Path(scratch, "toolkit")
            (draft / "lib").mkdir(parents=True)
            (draft / "bin").mkdir()
            (draft / "built").mkdir()
            shutil.copy(driver, draft / "lib" / "libcuda.so.1")
            shutil.copy(nvrtc, draft / "lib" / "standin_nvrtc.so")
            (draft / "bin" / "nvcc").write_text(script)
            (draft / "bin" / "nvcc").chmod(0o755)
            try:
                draft.rename(toolkit)
            except OSError:
                if not toolkit.is_dir():  # Otherwise another process was first.
                    raise
    return toolkit


def _nvcc(arguments):
    """Build the stand-in's kind of cubin, and leave any other job to the real nvcc."""
    from opgen.errors import CompileError
    from opgen.runtime.cuda.nvcc import find_nvcc
    from opgen.runtime.cuda.simulator import build_library

    if f"-arch={ARCH}" not in arguments or "--ptx" in arguments:
        arguments = [each.replace(ARCH, "sm_90") for each in arguments]
        os.environ.pop("CUDA_HOME", None)
        os.execv(find_nvcc(), [find_nvcc(), *arguments])
    source = Path(arguments[-1])
    text = source.read_text(encoding="utf-8")
    name = re.search(r'extern "C" __global__\s+void\s[^;{]*?(\w+)\s*\([^()]*\)\s*\{', text)[1]
    try:
        built = build_library([text], lambda: text, name)
    except CompileError as error:
        sys.exit(str(error))
    shutil.copy(built, source.with_suffix(".cubin"))
    link = Path(os.path.normpath(os.environ["OPGEN_STANDIN_LINK"]))
    if built.is_relative_to(link.parents[2]):  # A test may damage or delete a cache of its own.
        with contextlib.suppress(FileExistsError):
            link.symlink_to(built)


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    if len(sys.argv) < 2 or missing():
        sys.exit(missing() or __doc__)
    if sys.argv[1] == "--nvcc":
        _nvcc(sys.argv[2:])
    else:
        os.execvpe(sys.argv[1], sys.argv[1:], environment())
