"""Where a program's source comes from: a current generated package, else the templates."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opgen import resources
from opgen.hashing import blake2b
from opgen.ir import numpy_math
from opgen.plan.launch import Variant
from opgen.plan.program import SUFFIXES, Program

_GENERATOR = ("ir", "plan", "codegen")
_BOTH_TARGETS = (*resources.SHARED_HEADERS, "excerpts.j2")


class Generated(NamedTuple):
    """What `opgen build` wrote for an op."""

    module: Path
    numpy: Mapping[str, Callable[..., Any]]  # by the fingerprint of the program


@cache
def generator_digest(target: str) -> str:
    """Of everything that turns a graph into a target's text."""
    shared = b"".join((resources.TEMPLATES / "cuda" / name).read_bytes() for name in _BOTH_TARGETS)
    digest = blake2b(shared, digest_size=16)
    package = Path(resources.__file__).parent
    for folder in (resources.TEMPLATES / target, *(package / name for name in _GENERATOR)):
        for path in sorted(folder.iterdir()):
            if path.is_file():
                digest.update(path.read_bytes())
    return digest.hexdigest()


class Code:
    def __init__(self, program: Program, generated: Generated | None) -> None:
        self._program, self._generated = program, generated
        self._files: dict[str, str | None] = {}
        self._numpy: Callable[..., Any] | None = None
        self.kernel_name = f"{program.prefix}_kernel"

    def _file(self, target: str) -> str | None:
        """The op's generated file, if it has this very program."""
        if target not in self._files:
            text = ""
            if self._generated:
                module = self._generated.module
                path = module.parent / target / (module.stem + SUFFIXES[target])
                text = path.read_text("utf-8") if path.is_file() else ""
            self._files[target] = text if self._program.fingerprint in text else None
        return self._files[target]

    def key(self, variant: Variant, target: str) -> list[str]:
        """Determines `source`, and is found without filling in a template."""
        if self._program.stage.is_large:
            from opgen.codegen import cpp_excerpts

            excerpts = cpp_excerpts.excerpts_of(variant, self._program, target)
            return [generator_digest(target), self.kernel_name, repr(excerpts), repr(variant)]
        # An op's file holds two programs, so its text alone does not say whose kernel this is.
        mathematics = [self._program.fingerprint, self._file(target) or ""]
        return [generator_digest(target), *mathematics, repr(variant)]

    def source(self, variant: Variant, target: str) -> str:
        return self.sources([variant], target)

    def sources(self, variants: Sequence[Variant], target: str, op_text: str = "") -> str:
        from opgen.codegen import render

        program = self._program
        if not (op_text or program.stage.is_large):
            op_text = self._file(target) or render.op_source([program], target, "a graph")
        return render.kernel_source(variants, target, program, op_text)

    def numpy_source(self) -> str:
        from opgen.codegen import render

        return render.numpy_function(self._program, self._program.prefix)

    def numpy(self) -> Callable[..., Any]:
        if self._numpy is None and self._generated:
            self._numpy = self._generated.numpy.get(self._program.fingerprint)
        if self._numpy is None:
            # The text is printed from the graph: nothing of a formula's own text is in it.
            namespace: dict[str, Any] = {"np": np, "nm": numpy_math}
            exec(compile(self.numpy_source(), f"<{self._program.prefix}>", "exec"), namespace)
            self._numpy = namespace[self._program.prefix]
        return self._numpy
