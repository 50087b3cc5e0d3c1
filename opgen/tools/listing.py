"""Describing ops: `opgen list`, and the reference page of the built-in ones."""

from __future__ import annotations

import inspect
from pathlib import Path

from opgen import resources
from opgen.ir import meta
from opgen.language import folder, library
from opgen.language.definition import Definition
from opgen.language.operation import Operation, signature


def _call(definition: Definition) -> str:
    return f"{definition.name}{signature([*definition.inputs, *definition.attrs])}"


def _entry(definition: Definition) -> str:
    summary = " ".join(definition.doc.split()).partition(". ")[0].rstrip(".")
    outputs = ", ".join(output.name for output in definition.outputs)
    return f"  {_call(definition)} -> {outputs}" + (f"\n      {summary}." if summary else "")


def listing(opdefs: Path) -> str:
    sections = []
    if opdefs.is_dir() and opdefs.resolve() != resources.OPDEFS.resolve():
        own = [_entry(operation.definition) for operation in folder.load_folder(opdefs)]
        sections.append("\n".join([f"Ops in {opdefs}/:", *(own or ["  none"])]))
    built_in = library.built_in()
    entries = [_entry(built_in.definition(name)) for name in built_in]
    return "\n\n".join([*sections, "\n".join(["Built-in ops (from opgen import ops):", *entries])])


def _section(operation: Operation) -> str:
    definition = operation.definition
    calls = [f"{_call(definition)} -> {', '.join(each.name for each in definition.outputs)}"]
    if operation.differentiable:
        graph = operation.backward.graph
        taken = [node.param[0] for node in graph.inputs] + ["..."] * bool(definition.attrs)
        calls.append(
            f"{graph.name}({', '.join(taken)}) -> {', '.join(o.name for o in graph.outputs)}"
        )
    code = "\n".join([*calls, "", inspect.cleandoc("\n" + str(definition.forward.value))])
    conditions = [
        f"`{check.text}`"
        for check in operation.forward.checks
        if check.error is ValueError and check.condition is not meta.TRUE
    ]
    notes = [" ".join(definition.doc.split())]
    notes += [f"Requires {', '.join(conditions)}."] * bool(conditions)
    notes += ["Under autocast its result is float32."] * definition.autocast
    notes += ["It has no gradient."] * (not operation.differentiable)
    return f"## {definition.name}\n\n{' '.join(notes)}\n\n```python\n{code}\n```\n"


def reference_page() -> str:
    """The text of docs/ops.md."""
    operations = folder.load_folder(resources.OPDEFS)
    links = ", ".join(f"[{each.name}](#{each.name})" for each in operations)
    head = (
        "# The built-in ops\n\n"
        "<!-- Generated from opdefs/ by `make generate`. Do not edit. -->\n\n"
        "`from opgen import ops`. Each entry gives the call, its gradient's call (`...` stands for "
        "the op's attributes) and its formula. Every op also takes `out=` and `backend=`, and one "
        f"that draws takes `seed=`.\n\n{links}\n"
    )
    return "\n".join([head, *map(_section, operations)])
