"""The name that an unknown one was meant to be. A wrong hint is worse than none."""

from __future__ import annotations

import builtins
import math
import re
from collections.abc import Iterable

# What other languages and libraries call ours. The first that is a choice serves.
_SYNONYMS = {
    synonym: ours.split()
    for ours, synonyms in {
        "log": "ln",
        "clip": "clamp",
        "rint": "round",
        "concat": "cat concatenate",
        "uniform": "rand random",
        "normal": "randn",
        "stop_gradient": "detach",
        "expand_dims": "unsqueeze",
        "sigmoid": "expit",
        "sign": "sgn",
        "max": "amax",
        "min": "amin",
        "silu": "swish",
        "gather": "take takealongaxis takealongdim indexselect",
        "scatter": "scatteradd indexadd indexput putalongaxis",
        "bitwise_xor": "xor",
        "unflatten": "reshape view",
        "recur": "scan associativescan",
        "cast float32": "float",
        "cast int64": "int",
        "float16 float": "float16 fp16 f16 half",
        "bfloat16 float": "bfloat16 bf16 bfloat",
        "float32 float": "float32 fp32 f32",
        "float64 float": "float64 fp64 f64 double",
        "int64 int": "int64 long integer",
        "int": "int8 int16 int32",
        "bool": "boolean",
        "inf": "infinity",
        "attrs": "attributes",
        "doc": "description docstring",
    }.items()
    for synonym in synonyms.split()
}
# Functions of PyTorch, SciPy and others that are one slip away from a different one of ours.
_OTHER_FUNCTIONS = """
    acot adam addr cot coth csum dim erfcx gru irsqrt mad mae_loss mode nope smax smm sub
"""


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A did-you-mean, or `otherwise` where no one choice is clearly meant."""
    found = meant(word, choices)
    return otherwise if found is None else f"did you mean `{found}`?"


def suggest_function(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Likewise. A function of another library, such as `sort`, is no slip for one of ours."""
    import numpy as np

    known = {*dir(np), *dir(math), *dir(builtins), *_OTHER_FUNCTIONS.split()}
    found = meant(word, choices, slips=word.casefold().rstrip("_") not in known)
    return suggest(found, [found]) if found else otherwise


def meant(word: str, choices: Iterable[str], slips: bool = True) -> str | None:
    """The one choice that is `word` in another case, under another name, or but for one slip."""
    bare, choices = _bare(word), set(choices)
    found = [each for each in choices if _bare(each) == bare]
    found = found or [each for each in _SYNONYMS.get(bare, ()) if each in choices][:1]
    if slips and not found:
        found = [each for each in choices if _one_slip(bare, _bare(each))]
        # The likeliest slips double a letter or swap two.
        found = [each for each in found if set(_bare(each)) == set(bare)] or found
        if found and _digits(found[0]) != _digits(word):  # `int4` is not `int8`
            return None
    return found[0] if len(found) == 1 else None


def _bare(word: str) -> str:
    return re.sub("[-_]", "", word.casefold())


def _digits(word: str) -> list[str]:
    return sorted(filter(str.isdigit, word))


def _one_slip(a: str, b: str) -> bool:
    """Whether one letter is missing, added or wrong, or two neighbours have changed places."""
    if max(len(a), len(b)) < 3:
        return False
    same = next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
    a, b = a[same:], b[same:]
    return b in (a[1:], b[:1] + a, b[:1] + a[1:], a[1:2] + a[:1] + a[2:])
