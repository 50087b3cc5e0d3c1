"""Names of every kind, text that must stay text, and opdefs as people type them."""

import json

import numpy as np
import pytest
from language_support import close, floats, op, opdef, same

import opgen
from opgen.language import folder

NAMES = str.split("""
    double float int auto register this new template operator namespace unsigned long bool
    threadIdx blockIdx warpSize __shared__ __global__ _Bool half float4 NULL INFINITY NAN EOF
    M_PI CUDART_VERSION errno linux unix main i j n N T Real real Int opgen cast np nm math link
    _op _numpy_forward result value flag params args lane row stride offset count tile seed_
    self exp where sum uniform size tuple print _ __ x_ x__ x_2 v_ α ά alpha 变量 量 é match type
""")


@pytest.mark.parametrize("role", ["inputs", "attrs", "temporaries"])
def test_any_identifier_is_a_name(backend, role):
    # Each value is read twice, so that it gets a variable in every target.
    steps = "".join(f"y = where(y > {name}, y - {name}, y + {name})\n" for name in NAMES)
    tail = "y = y * exp(0 * y) + sum(y * (uniform() < 2), 0)"
    values = dict(zip(NAMES, map(float, range(1, 999))))
    if role == "temporaries":
        forward = "".join(f"{name} = x * 0 + {value}\n" for name, value in values.items())
        function, given = op(f"{forward}y = x\n{steps}{tail}"), {}
    elif role == "attrs":
        attrs = ", ".join(f"{name}: {{type: float}}" for name in NAMES)
        function, given = op(f"y = x\n{steps}{tail}", attrs=f"{{{attrs}}}"), values
    else:
        function, given = op(f"y = x\n{steps}{tail}", str(["x", *NAMES])), values
    expected = 0.5
    for value in values.values():
        expected += -value if expected > value else value
    same(function(floats(0.5, 0.5), **given, backend=backend), [3 * expected] * 2)


@pytest.mark.parametrize("name", ["double", "tuple", "α"])
def test_an_op_may_be_named_like_a_keyword_of_c_or_a_builtin(backend, name):
    function = op("float = i * n\nout = i + n", "[i, n]", "[float, out]", name=name)
    assert (function.__name__, function.grad.__name__) == (name, f"{name}_grad")
    same(function.grad(floats(2), floats(3), dfloat=1, dout=10, backend=backend), [[13], [12]])


def test_names_are_normalised_as_pythons_are():
    function = op("y = ﬁ * µ", "[fi]", attrs="{µ: {type: float}}")
    assert function(fi=2.0, μ=3, backend="numpy") == 6


AWKWARD = [
    '""" + 1 / 0 + """',
    '\'\'\'\'"""""',
    "*/ #error text became code /*",
    "a\n#error text became code\n1 / 0",
    "a\r#error text became code\r1 / 0",
    "a\u2028b\x85c\x0cd\x00e\ud800",
    '\n#include "missing.h"\n',
    "{{ 1 / 0 }} {% x %} \\N \\x",
    "a trigraph ??/",
    "a backslash \\",
]


def test_docs_choices_hints_and_comments_stay_text(backend, tmp_path, build_package):
    tests = " + ".join(f"{at} * (mode == {text!a})" for at, text in enumerate(AWKWARD))
    keys = {
        "doc": json.dumps("\n".join(AWKWARD)),
        "attrs": json.dumps({"mode": {"type": "enum", "choices": AWKWARD, "default": AWKWARD[0]}}),
        "require": json.dumps([f"ndim(x) == 1, {AWKWARD[3]!r}"]),
    }
    text = opdef(f'y = x * ({tests})  # """ */ \\', name="awkward", **keys)
    package = build_package({'a"""*\\\n1 coding=rot13': text})
    for function in (opgen.loads(text), package.awkward):
        assert AWKWARD[0] in function.__doc__
        for at, choice in enumerate(AWKWARD):
            same(function(floats(1), choice, backend=backend), [at])
        with pytest.raises(ValueError, match="text became code"):
            function(1.0)


CLEAN = """\
name: shift
doc: Décalage, 平移.
inputs: [x]
outputs: [y]
attrs:
  eps: {type: float, default: 0.00001}
  mode: {type: enum, choices: ["none", "on", "no", "null", "1"], default: "no"}
  axis: {type: axes, default: -1}
  fast: {type: bool, default: true}
forward: |
  y = asin(x) + eps if mode == "on" else sum(exp(x), axis)
"""
TYPED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "comments": "# An op\n" + CLEAN.replace("\n", "  # note\n"),
    "trailing blanks": CLEAN.replace("\n", " \t\n"),
    "blank lines": CLEAN.replace("\n", "\n\n \n"),
    "no last newline": CLEAN.rstrip(),
    "document marks": f"---\n{CLEAN}...\n",
    "indented": "  " + CLEAN.replace("\n", "\n  "),
    "no name": CLEAN.replace("name: shift\n", ""),
    "exponent": CLEAN.replace("0.00001", "1e-5"),
    "bare choices": CLEAN.replace('"', "", 12),
    "capital true": CLEAN.replace("true", "True"),
    "one line": CLEAN.replace("|\n  ", ""),
    "numpy": CLEAN.replace("asin", "np.arcsin").replace("exp(", "numpy.exp("),
    "block list": CLEAN.replace(" [x]", "\n- x").replace("[y]", "y"),
    "bare map": CLEAN.replace(" [x]", "\n  x:"),
    "empty keys": CLEAN + "require:\nsaves:\nsamples:\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", TYPED.values(), ids=TYPED)
def test_an_opdef_as_typed_is_the_clean_op(tmp_path, text, encoding):
    def meaning(operation):
        definition = operation.definition
        outputs = operation.forward.outputs, operation.backward.graph.outputs
        choices = [each.choices for each in definition.attrs]
        return operation.name, definition.doc, operation.signature, choices, outputs

    (tmp_path / "shift.yml").write_bytes(text.encode(encoding))
    assert list(map(meaning, folder.load_folder(tmp_path))) == [meaning(folder.load_text(CLEAN))]


def test_the_clean_op_computes_its_formula():
    function = opgen.loads(CLEAN)
    close(function([0.5], mode="on", backend="numpy"), [np.pi / 6 + 1e-5])
