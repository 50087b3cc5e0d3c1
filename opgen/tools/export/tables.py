"""A function's plans as C, in the types of runtime/native/exported/tables.c."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from opgen.codegen import render
from opgen.ir import dtypes
from opgen.ir.integers import LOWEST, wrapped
from opgen.plan.host import INSTRUCTIONS
from opgen.plan.launch import Variant
from opgen.runtime.cuda.dlpack import type_code
from opgen.tools.export.candidates import Candidate
from opgen.tools.export.entry import Entry, size_variable
from opgen.tools.export.interface import c_string
from opgen.tools.export.library import Exported
from opgen.tools.export.wording import describe

TYPES = {name: type_code(name) for name in dtypes.ITEM_BYTES}
_NAMES = {
    number: f"CALL_{name}" if number < INSTRUCTIONS["add"] else name.upper()
    for name, number in INSTRUCTIONS.items()
}
_LONGEST_GUARD = 30  # characters, that a comment shows


def _word(value: int) -> str:
    return "INT64_MIN" if wrapped(value) == LOWEST else str(wrapped(value))


def _filled(items: Iterable[str]) -> str:
    """No line breaks inside an item."""
    text = " ".join(f"{item},".replace(" ", "\0") for item in items)
    return "\n    ".join(textwrap.wrap(text, 96, break_on_hyphens=False)).replace("\0", " ")


def _groups(candidate: Candidate, kernels: Mapping[Variant, str]) -> list[tuple[str, str]]:
    head, words, *launches = candidate.words
    steps = [
        ", ".join([_NAMES[words[at]], *map(_word, words[at + 1 : at + 4])])
        for at in range(0, len(words), 4)
    ]
    groups = [
        ("The counts, and each buffer's bytes", [*map(_word, head)]),
        ("The steps of its guards and its cost", steps[: candidate.testing_steps]),
        ("The other steps", steps[candidate.testing_steps :]),
        *(
            (f"A launch of {kernels[v]}", [*map(_word, n)])
            for v, n in zip(candidate.variants, launches)
        ),
    ]
    return [(label, _filled(items)) for label, items in groups if items]


def _comment(entry: Entry, candidate: Candidate, dtype: str) -> str:
    sizes = [f"{name} = {candidate.sample[size_variable(name)]}" for name in entry.sizes]
    guards = [text for text in map(describe, candidate.guards) if len(text) <= _LONGEST_GUARD]
    what = "A refusal" if candidate.refusal else "A plan"
    made = f", made for {', '.join(sizes)}" if sizes else ""
    return f"{what} in {dtype}{made}." + f" Among its guards: {'; '.join(guards)}." * bool(guards)


def _message(parts: Sequence[Any]) -> str:
    texts = [text.replace("\1", " ").replace("\2", " ") for text in parts[::2]]
    marks = ["\2" if value is None else "\1" for value, _ in parts[1::2]]
    return c_string("".join(chain.from_iterable(zip(texts, [*marks, ""]))))


def _fields(
    candidate: Candidate, kernels: Mapping[Variant, str], numbers: Mapping[str, int]
) -> dict[str, Any]:
    lists = {
        "fills": [*chain.from_iterable(candidate.fills)],
        "derived": candidate.shape_slots,
        "in_place": [*chain.from_iterable(candidate.in_place)],
        "kernels": [numbers[kernels[variant]] for variant in candidate.variants],
    }
    if candidate.refusal:
        lists = {"derived": [slot for _, slot in candidate.refusal[1::2]]}
    return {
        "groups": _groups(candidate, kernels),
        "word_count": sum(map(len, candidate.words)),
        "testing_steps": candidate.testing_steps,
        "cost": candidate.cost_slot,
        "lists": lists,
        "refusal": candidate.refusal and _message(candidate.refusal),
    }


def plans_source(function: Exported, number: int, numbers: Mapping[str, int]) -> str:
    """`numbers` are those of the library's kernels, by their names."""
    entry, overloads, most_slots = function.entry, [], 0
    for dtype, plans, kernels in function.overloads:
        candidates = [*plans.running, *plans.refusing]
        fields = [
            {"comment": _comment(entry, each, dtype), **_fields(each, kernels, numbers)}
            for each in candidates
        ]
        types = [f"TYPES + {[*TYPES].index(each.dtype)}" for each in plans.typical.arrays]
        overloads.append((types, fields))
        counts = (each.words[0] for each in candidates)
        most_slots = max(most_slots, *(head[0] + head[2] + head[3] for head in counts))
    arrays = []
    for array, dims in zip(
        plans.typical.arrays, [*entry.inputs.values(), *[None] * len(plans.typical.arrays)]
    ):
        named = (
            f"AXIS_NAMED({entry.sizes.index(n)})" if isinstance(n, str) else str(n)
            for n in dims or ()
        )
        arrays.append((c_string(array.name), [*named] or ["AXIS_DERIVED"] * len(array.shape)))
    return render.fill(
        "export/plans.c.j2",
        name=function.name,
        number=number,
        overloads=overloads,
        arrays=arrays,
        input_count=len(entry.inputs),
        seed_count=len(entry.seeds),
        attribute_count=len(entry.numbers),
        sizes=[*map(c_string, entry.sizes)],
        bases=[at for at, node in enumerate(entry.inputs) if node in entry.aliases],
        most_slots=most_slots,
    )
