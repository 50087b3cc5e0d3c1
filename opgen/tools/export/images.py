"""Compiles the kernels of a CUDA export: a cubin for each architecture, and PTX for later ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opgen.runtime import cache
from opgen.runtime.cuda.compilers import find_quickest_compiler
from opgen.runtime.cuda.nvcc import cubin_key
from opgen.runtime.native.threads import get_num_threads
from opgen.tools.export.flags import ExportError


def architectures(names: Sequence[str]) -> list[str]:
    """Checked, and the newest first."""
    for name in names:
        if not re.fullmatch("sm_[0-9]{2,3}[af]?", name):
            raise ExportError(f"--arch {name}: write architectures as in `--arch sm_80,sm_90`")
        try:
            find_quickest_compiler().ptx("", name)
        except ValueError as problem:
            raise ExportError(f"--arch {name}: {problem}") from None
    return sorted(names, key=lambda name: (int(name.strip("sm_af")), name), reverse=True)


def compile_all(
    sources: Mapping[str, str], archs: Sequence[str], report: Callable[[str], None]
) -> dict[str, dict[str, bytes]]:
    """Each kernel's images, by the endings of their files. The PTX is for the oldest arch."""
    compiler, oldest = find_quickest_compiler(), archs[-1].rstrip("af")

    def compile_one(source: str) -> dict[str, bytes]:
        def write_ptx(path: Path) -> None:
            path.write_bytes(compiler.ptx(source, oldest).encode())

        found = {f"{arch}.cubin": compiler.cubin([source], lambda: source, arch) for arch in archs}
        ptx = cache.fetch(cubin_key([source], oldest), ".ptx", write_ptx, compiler.description)
        return {**found, "ptx": ptx.read_bytes()}

    images = {}
    with ThreadPoolExecutor(get_num_threads()) as pool:
        for name, found in zip(sources, pool.map(compile_one, sources.values())):
            images[name] = found
            report(f"compiled kernel {len(images)} of {len(sources)}: {name}")
    return images
