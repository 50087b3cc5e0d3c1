"""Fills in the templates. Only a build or a miss of the kernel cache imports it."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from functools import cache

import jinja2

from opgen import resources
from opgen.codegen import cpp, cpp_excerpts, cuda_phases, numpy_source
from opgen.plan.body import Assignment
from opgen.plan.launch import Variant
from opgen.plan.program import SUFFIXES, Program

_WIDTH = 100
_INCLUDE = re.compile(r'^#include "(.+)"\n', re.MULTILINE)
_HEADERS = {"cpu": "opgen.h", "cuda": "opgen.cuh"}
_INTEGERS = {"8": "signed char", "16": "short", "32": "int", "64": "long long"}
_FLOAT8 = {"float8_e4m3fn": "Float8E4M3", "float8_e5m2": "Float8E5M2"}
_FLOATS = {
    "cpu": {"float16": "Half", "bfloat16": "BFloat16", **_FLOAT8},
    "cuda": {"float16": "__half", "bfloat16": "__nv_bfloat16", **_FLOAT8},
}


def _storage(dtype: str, target: str) -> str:
    """The C++ type of an array's elements."""
    if "int" in dtype:
        bits = dtype.lstrip("uint")
        if target == "cpu":
            return dtype[0] + bits
        return (
            ("unsigned " + _INTEGERS[bits].removeprefix("signed "))
            if dtype[0] == "u"
            else _INTEGERS[bits]
        )
    return {"float32": "float", "float64": "double", **_FLOATS[target]}.get(dtype, dtype)


def _wrapped(items: Sequence[str], opening: str, closing: str, indent: int = 0) -> str:
    """A bracketed list in C++, on as many lines as it needs."""
    lines, margin = [" " * indent + opening], " " * (indent + 4)
    if len(lines[0]) + len(", ".join(items)) + len(closing) > _WIDTH:
        lines.append(margin)
    for at, item in enumerate(items, 1):
        item += closing if at == len(items) else ", "
        if len(lines[-1]) + len(item.rstrip()) > _WIDTH and lines[-1] != margin:
            lines.append(margin)
        lines[-1] += item
    return "\n".join(line.rstrip() for line in lines)[indent:] + ("" if items else closing)


def _python_list(items: Sequence[str], opening: str, closing: str, indent: int = 0) -> str:
    """A bracketed list in Python: on one line, or with one item to a line."""
    line = opening + ", ".join(items) + closing
    if indent + len(line) <= _WIDTH:
        return line
    margin = " " * indent
    return opening + "".join(f"\n{margin}    {item}," for item in items) + f"\n{margin}{closing}"


def _comment(text: str, marker: str) -> str:
    """Text of any kind as a comment: nothing in it can end the comment or continue it."""
    safe = "".join(c if (c.isprintable() or c == "\n") and c != "\\" else " " for c in text)
    lines = [
        part
        for line in safe.replace("??", "? ?").split("\n")
        for part in textwrap.wrap(line, _WIDTH - 8) or [""]
    ]
    return "\n".join(f"{marker} {line}".rstrip() for line in lines)


def _expression(assignment: Assignment, target: str = "cuda") -> str:
    _, op, kind, param, operands = assignment
    return cpp.expression(op, kind, param, operands, target)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(resources.TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        optimized=False,  # Folding constants takes longer than it saves.
        cache_size=-1,  # A bounded cache has a lock, which a fork could leave held.
    )
    environment.filters.update(
        storage=_storage,
        wrapped=_wrapped,
        listed=_python_list,
        comment=_comment,
        expression=_expression,
        phases_of=cuda_phases.phases_of,
        slot_of=cuda_phases.slot_of,
    )
    return environment


def fill(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def op_source(programs: Sequence[Program], target: str, origin: str, doc: str = "") -> str:
    """The mathematics of some programs, with no loop, dtype or layout in it."""
    groups = [(program, cpp.functions(program, target)) for program in programs]
    return fill(f"{target}/op{SUFFIXES[target]}.j2", groups=groups, origin=origin, doc=doc)


def numpy_function(program: Program, name: str) -> str:
    return fill("python/numpy.py.j2", function=numpy_source.function(program, name))


def _excerpts(variant: Variant, program: Program, target: str) -> str:
    found = program.stage.is_large and cpp_excerpts.excerpts_of(variant, program, target)
    return fill("cuda/excerpts.j2", excerpts=found, target=target) if found else ""


def drivers(
    kernels: Sequence[tuple[Variant, str, str]], target: str, program: Program, op_file: str
) -> str:
    """Each variant, in its namespace and under its name. Nothing is included twice."""
    template, seen = f"{target}/kernel{SUFFIXES[target]}.j2", set[str]()
    op_file = _HEADERS[target] if program.stage.is_large else op_file

    def once(match: re.Match[str]) -> str:
        is_new = match[1] not in seen
        seen.add(match[1])
        return match[0] * is_new

    texts = (
        fill(
            template,
            **variant._asdict(),
            scope=scope,
            name=name,
            op_file=op_file,
            excerpts=_excerpts(variant, program, target),
        )
        for variant, scope, name in kernels
    )
    return _INCLUDE.sub(once, "\n".join(texts))


def kernel_source(variants: Sequence[Variant], target: str, program: Program, op_text: str) -> str:
    """Drivers as one file that compiles alone: `op_text` and the headers replace their includes."""
    op_file, prefix = "op" + SUFFIXES[target], program.prefix
    seen: set[str] = set()

    def included(match: re.Match[str]) -> str:
        name = match[1]
        if name in seen:
            return ""
        seen.add(name)
        path = resources.TEMPLATES / target / name
        return (
            _INCLUDE.sub(included, op_text if name == op_file else path.read_text("utf-8")) + "\n"
        )

    named = [
        (variant, f"opgen::launch_{number}", f"{prefix}_kernel_{number}")
        for number, variant in enumerate(variants, 1)
    ]
    if len(variants) == 1:
        named = [(variants[0], "opgen", f"{prefix}_kernel")]
    return _INCLUDE.sub(included, drivers(named, target, program, op_file))
