"""Run a command in which `cuda-sim` builds its kernels with ASan and UBSan.

    python tests/cuda/sanitizers.py python -m pytest tests

ASan is preloaded, so it replaces the malloc that NumPy calls and every array gets redzones. A
finding ends the process, with the report on stderr: pytest needs `--capture=sys` to show it.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def environment():
    """Return this process's environment with the sanitizers on, or None if they are missing."""
    from opgen.runtime.compiler import find_compiler

    libraries = []
    # clang links no sanitizer into a library. ASan looks for the C++ library as it starts, and
    # Python itself does not link that.
    for name in ("libasan.so", "libubsan.so", "libstdc++.so"):
        command = [*find_compiler().command, f"-print-file-name={name}"]
        path = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        if not os.path.isabs(path):
            return None
        libraries.append(os.path.realpath(path))
    return {
        **os.environ,
        "OPGEN_SIM_SANITIZE": "1",
        "LD_PRELOAD": " ".join(libraries),
        # Python leaks by design, and ASan's fake stacks know nothing of the simulator's fibers.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:redzone=256",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    if (sanitized := environment()) is None:
        sys.exit("the C++ compiler has no libasan.so")
    os.execvpe(sys.argv[1], sys.argv[1:], sanitized)
