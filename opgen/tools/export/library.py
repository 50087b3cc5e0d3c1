"""All the functions of one export, with their plans and their names in C."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opgen.plan.launch import Variant
from opgen.plan.naming import cpp_spelling
from opgen.tools.export import search
from opgen.tools.export.entry import Entry, entries
from opgen.tools.export.flags import ExportError, Order
from opgen.tools.export.search import Plans

MOST_KERNELS = 1000  # in one library

# CMake's own targets, and the libraries and headers that every C program may use.
_TAKEN = """
    all clean depend edit_cache help install package preinstall rebuild_cache test
    debug general optimized
    c cuda dl gcc m opgen pthread rt stdc
    alloca assert complex ctype dlfcn endian errno features fenv float inttypes limits locale math
    memory sched setjmp signal stdarg stdatomic stdbool stddef stdint stdio stdlib string strings
    threads time unistd wchar
"""


class Overload(NamedTuple):
    """A function in one float type."""

    dtype: str
    plans: Plans
    kernels: dict[Variant, str]  # with their names


class Exported(NamedTuple):
    entry: Entry
    name: str  # in C, without the library's
    overloads: list[Overload]


def check_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise ExportError(
            f"the library is named after its folder, and {name!r} is no name in C: give -o a "
            "folder whose name is a letter and then letters, digits or underscores"
        )
    if name in _TAKEN.split():
        raise ExportError(
            f"the library is named after its folder, and C or CMake has taken the name `{name}`: "
            "give -o another folder"
        )


def _c_names(found: Sequence[Entry]) -> list[str]:
    names = [each.name if each.name.isascii() else cpp_spelling(each.name) for each in found]
    symbols = ["last_error", "set_num_threads", *names, *(f"{name}_shapes" for name in names)]
    for symbol, count in Counter(map(str.casefold, symbols)).items():
        if count > 1:
            raise ExportError(
                f"two functions would be named `{symbol}`: rename an op, or export it apart"
            )
    return names


def _overload(entry: Entry, name: str, dtype: str, target: str) -> Overload:
    plans = search.plans(entry, dtype, target)
    variants = dict.fromkeys(variant for each in plans.running for variant in each.variants)
    return Overload(dtype, plans, {v: f"{name}_{dtype}_{n}" for n, v in enumerate(variants, 1)})


def plan_library(
    orders: Sequence[Order], dtypes: Sequence[str], target: str, report: Callable[[str], None]
) -> list[Exported]:
    found = [entry for order in orders for entry in entries(order)]
    functions = [Exported(entry, name, []) for entry, name in zip(found, _c_names(found))]
    kernels = 0
    for dtype in dtypes:
        for entry, name, overloads in functions:
            report(f"planning {name} in {dtype}")
            overload = _overload(entry, name, dtype, target)
            given = [
                [a.dtype for a in o.plans.typical.arrays[: len(entry.inputs)]]
                for o in (*overloads, overload)
            ]
            if given[-1] in given[:-1]:  # It has no float input.
                continue
            overloads.append(overload)
            # The other types will take about as many, so there is no need to wait for them.
            kernels += len(overload.kernels) * len(dtypes) * (dtype == dtypes[0])
            fewer = "fewer types in --dtype, " * (len(dtypes) > 1)
            if kernels > MOST_KERNELS:
                raise ExportError(
                    f"that would be too many variants: over {MOST_KERNELS} kernels. Narrow it with "
                    f"{fewer}numbers in --shape, or fewer ops."
                )
    return functions
