"""The files of an export, by their paths in its folder."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from opgen import resources
from opgen.codegen import render
from opgen.hashing import blake2b
from opgen.plan.program import SUFFIXES
from opgen.runtime import host
from opgen.runtime.native import loader
from opgen.tools.export import images, interface, tables
from opgen.tools.export.flags import ExportError
from opgen.tools.export.library import Exported

_NATIVE = Path(loader.__file__).parent
_EXECUTOR = [name for name in loader.EXECUTOR_FILES if name != "together.c"]
_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")  # in the order of exported/on_cpu.c
_COPIED = "// Copied by opgen. Do not edit.\n//\n"


def _op_files(functions: Sequence[Exported], target: str) -> dict[str, tuple[str, str]]:
    """For each function, the name and the text of its op's mathematics."""
    found = dict[str, tuple[str, str]]()
    for operation, group in groupby(functions, lambda each: each.entry.order.operation):
        own = list(group)
        programs = [each.entry.function.program for each in own]
        doc = f"The op {operation.name}. {operation.definition.doc}"
        text = render.op_source(programs, target, "its opdef", doc)
        found |= dict.fromkeys((each.name for each in own), (own[0].name + SUFFIXES[target], text))
    return found


def _cpu_files(library: str, functions: Sequence[Exported]) -> dict[str, str]:
    files = {
        f"src/cpu/{p.name}": _COPIED + p.read_text("utf-8")
        for p in sorted((resources.TEMPLATES / "cpu").glob("*.h"))
    }
    for name in resources.SHARED_HEADERS:
        files[f"src/cuda/{name}"] = _COPIED + (resources.TEMPLATES / "cuda" / name).read_text(
            "utf-8"
        )
    files["src/cpu/names.h"] = render.fill("export/names.h.j2", library=library)
    sources, op_files = [], _op_files(functions, "cpu")
    for function in functions:
        op_file, files[f"src/cpu/{op_file}"] = op_files[function.name]
        for dtype, _, kernels in function.overloads:
            named = [
                (v, f"opgen::{name}_kernel", f"OPGEN_KERNEL({name})") for v, name in kernels.items()
            ]
            if named:
                sources.append(f"{function.name}.{dtype}.cpp")
                files[f"src/cpu/{sources[-1]}"] = '#include "names.h"\n\n' + render.drivers(
                    named, "cpu", function.entry.function.program, op_file
                )
    flags = [flag for flag in host.FLAGS if flag.startswith("-fno-") and "alias" not in flag]
    values = {"library": library, "sets": _INSTRUCTION_SETS}
    files["src/kernels.c"] = render.fill(
        "export/cpu_kernels.c.j2", kernels=_kernel_numbers(functions), **values
    )
    files["CMakeLists.txt"] = render.fill(
        "export/CMakeLists.txt.j2", target="cpu", sources=sources, flags=flags, **values
    )
    return files


def _cuda_files(
    library: str, functions: Sequence[Exported], archs: Sequence[str], report: Callable[[str], None]
) -> dict[str, str | bytes]:
    op_files = _op_files(functions, "cuda")
    files: dict[str, str | bytes] = {f"src/cuda/{name}": text for name, text in op_files.values()}
    sources, symbols = {}, {}
    for function in functions:
        code, (_, op_text) = function.entry.function.code, op_files[function.name]
        for variant, name in (each for o in function.overloads for each in o.kernels.items()):
            sources[name], symbols[name] = (
                code.sources([variant], "cuda", op_text),
                code.kernel_name,
            )
    kernels, digest = [], blake2b(digest_size=16)
    for name, compiled in images.compile_all(sources, archs, report).items():
        kernels.append({"symbol": symbols[name], "files": [f"{name}.{each}" for each in compiled]})
        files |= {f"src/opgen_images/{name}.{each}": data for each, data in compiled.items()}
        digest.update(b"".join(compiled.values()))
    files["src/kernels.c"] = render.fill(
        "export/cuda_kernels.c.j2",
        library=library,
        kernels=kernels,
        archs=archs,
        digest=digest.hexdigest(),
    )
    files["CMakeLists.txt"] = render.fill(
        "export/CMakeLists.txt.j2", library=library, target="cuda"
    )
    return files


def _kernel_numbers(functions: Sequence[Exported]) -> dict[str, int]:
    names = (name for each in functions for o in each.overloads for name in o.kernels.values())
    return {name: number for number, name in enumerate(names)}


def export_files(
    library: str, functions: Sequence[Exported], archs: Sequence[str], report: Callable[[str], None]
) -> dict[str, bytes]:
    """With no `archs`, it is for the CPU."""
    target = "cuda" if archs else "cpu"
    copied = {f"src/executor/{name}": _NATIVE / name for name in _EXECUTOR}
    for name in ("tables", "arrays", "choice", f"on_{target}", "call"):
        copied[f"src/exported/{name}.c"] = _NATIVE / "exported" / f"{name}.c"
    texts = {path: _COPIED + source.read_text("utf-8") for path, source in copied.items()}
    prototypes = [interface.prototype(each, library, at) for at, each in enumerate(functions)]
    taken = set(re.findall(r"\w+(?=\()", "".join(texts.values())))
    if clash := taken & {each.symbol + end for each in prototypes for end in ("", "_shapes")}:
        raise ExportError(f"the library itself uses the name `{min(clash)}`: change -o")
    values = {"library": library, "functions": prototypes, "target": target}
    texts[f"{library}.h"] = render.fill("export/header.h.j2", archs=archs, **values)
    texts["src/library.c"] = render.fill(
        "export/library.c.j2", executor=_EXECUTOR, types=tables.TYPES, **values
    )
    numbers = _kernel_numbers(functions)
    for at, function in enumerate(functions):
        texts[f"src/plans/{function.name}.c"] = tables.plans_source(function, at, numbers)
    own = (
        _cuda_files(library, functions, archs, report) if archs else _cpu_files(library, functions)
    )
    files: Mapping[str, str | bytes] = {**texts, **own}
    return {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
