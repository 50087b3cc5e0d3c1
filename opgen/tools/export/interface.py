"""A function's parameters in C, and what the header says of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from opgen.plan.call import to_word
from opgen.plan.naming import CPP_RESERVED, Namer, cpp_spelling
from opgen.tools.export import sums
from opgen.tools.export.library import Exported
from opgen.tools.export.search import Plans
from opgen.tools.export.sums import Sum, Trials
from opgen.tools.export.wording import describe

_RESERVED = CPP_RESERVED | {
    *("seed", "stream", "DLTensor", "int64_t", "uint64_t"),
    *("I", "complex", "imaginary", "noreturn", "typeof_unqual"),
}


class Prototype(NamedTuple):
    """What the templates read."""

    name: str
    symbol: str
    number: int
    doc: str
    table: list[str]
    notes: str
    declared: list[str]
    defined: list[str]  # Their names end in `_`, unlike any macro or function of the executor's.
    arrays: list[str]
    words: list[str]  # of the attributes
    fixed: list[tuple[str, str, str]]  # a word, the value that it must have, and the message
    seeded: bool


def c_string(text: str) -> str:
    """A literal in ASCII, with no trigraph."""
    data = text.encode(errors="backslashreplace").replace(b"\0", b" ")
    return (
        '"'
        + "".join(chr(n) if 32 <= n < 127 and chr(n) not in '"\\?' else f"\\{n:03o}" for n in data)
        + '"'
    )


def _size(size: Sum, at: int, axis: int, plans: Plans) -> str:
    """As a formula of the named sizes and the attributes, if one holds for every plan."""
    sources = (atom.source for atom in sums.atoms_in([size]) if not atom.args)
    is_plain = all(isinstance(each, str) or each.op == "attr" for each in sources)
    for other in plans.running:
        trial = Trials.repeating(other.sample, 1)
        is_plain &= bool(trial(size) == trial(other.arrays[at].shape[axis]))
    return describe(size) if is_plain else "?"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _array_rows(function: Exported, names: Sequence[str]) -> list[list[str]]:
    rows, plans, given = [], function.overloads[0].plans, [*function.entry.inputs.values()]
    for at, (name, array) in enumerate(zip(names, plans.typical.arrays)):
        dims = given[at] if at < len(given) else None
        sizes = dims or [_size(size, at, axis, plans) for axis, size in enumerate(array.shape)]
        types = dict.fromkeys(each.plans.typical.arrays[at].dtype for each in function.overloads)
        role = "in" if at < len(given) else "out"
        rows.append([name, role, f"({', '.join(map(str, sizes))})", " or ".join(types)])
    return rows


def _notes(function: Exported, rows: Sequence[Sequence[str]]) -> str:
    entry, notes = function.entry, []
    definition = entry.order.operation.definition
    arguments = {each.name for each in entry.numbers}
    settled: dict[str, Any] = {
        each.name: entry.order.fixed[each.name]
        for each in definition.attrs
        if each.name not in arguments and not each.sets
    }
    if settled:
        notes.append(f"Exported with {', '.join(f'{n}={v!r}' for n, v in settled.items())}.")
    if absent := [each.name for each in definition.inputs if each.name not in entry.order.shapes]:
        notes.append(f"It has no {' and no '.join(absent)}.")
    if any("?" in row[2] for row in rows):
        notes.append("The function that ends in _shapes gives each size that is shown as ?.")
    notes += [f"Requires {str(each.value).strip()}." for each in definition.require]
    return "\n".join(notes)


def prototype(function: Exported, library: str, number: int) -> Prototype:
    entry, namer = function.entry, Namer(_RESERVED, cpp_spelling)
    arrays = [namer(each.name) for each in function.overloads[0].plans.typical.arrays]
    rows = _array_rows(function, arrays)
    parameters = [("const DLTensor*" if row[1] == "in" else "DLTensor*", row[0]) for row in rows]
    words, fixed = [], []
    for each in entry.numbers:
        name, is_float = namer(each.name), each.type == "float"
        parameters.append(("double" if is_float else "int64_t", name))
        words.append(f"bits_of({name}_)" if is_float else f"(uint64_t){name}_")
        default = (
            f"{each.default!r} by default in Python"
            if isinstance(each.default, int | float)
            else ""
        )
        if each.name in entry.order.fixed:
            default = f"must be {entry.order.fixed[each.name]!r}"
            message = c_string(f"{entry.name}: `{each.name}` {default}, as it was exported")
            fixed.append(
                (words[-1], f"UINT64_C({to_word(entry.order.fixed[each.name]):#x})", message)
            )
        rows.append([name, "", "", default])
    last = ["uint64_t seed"] * bool(entry.seeds) + ["void* stream"]
    operation = entry.order.operation
    doc = f"{operation.name}. {operation.definition.doc}".strip()
    if entry.name != operation.name:
        doc = f"The gradient of {operation.name}." + " Give it the same seed." * bool(entry.seeds)
    return Prototype(
        *(function.name, f"{library}_{function.name}", number, doc, _aligned(rows)),
        _notes(function, rows),
        [*(f"{kind} {name}" for kind, name in parameters), *last],
        [*(f"{kind} {name}_" for kind, name in parameters), *last],
        [f"{name}_" for name in arrays],
        *(words, fixed, bool(entry.seeds)),
    )
