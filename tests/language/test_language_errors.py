"""Every diagnostic names its cause, at its line and column. Here, `§` marks the place."""

import pytest
from language_support import opdef

import opgen
from opgen.language import folder, limits

HEAD = "inputs: [x]\noutputs: [y]\n"
TAIL = "outputs: [y]\nforward: y = x\n"
WHOLE = "inputs: [x]\n" + TAIL
ATTRS = "{p: {type: float}, mode: {type: enum, choices: [fast, exact]}}"

FILES = [
    ("§", "the opdef is empty"),
    ("§- x\n", "must be a map"),
    ("§" + HEAD, "has no `forward`"),
    (WHOLE + "§---\n" + WHOLE, "a second YAML document"),
    (HEAD + "§foward: y = x\n", "unknown key `foward`", "did you mean `forward`?"),
    ("inputs: [x]\noutputs: {y: {dtype: §int}}\nforward: y = x\n", "needs a width", "int64"),
    (WHOLE + "§inputs: [z]\n", "duplicate key `inputs`", "line 1"),
    (WHOLE + "§[a]: b\n", "a key must be a name"),
    (WHOLE + "doc: a§: b\n", "invalid YAML"),
    (WHOLE + "doc: a§\x01\n", "the character U+0001"),
    (WHOLE + "doc: §*nothing\n", "unknown YAML alias"),
    (WHOLE + "doc: §!!python/name:os.system\n", "tags are not allowed"),
    (WHOLE + "attrs:\n§\tp: {type: float}\n", "tab", "use spaces"),
    ("name:§\xa0f\n" + WHOLE, "no-break space"),
    ("§```yaml\n" + WHOLE + "```\n", "Markdown fence"),
    (WHOLE + "attrs: {p: {type: §ENUM}}\n", "did you mean `enum`?"),
    (HEAD + "forward: |\n§\ty = x\n", "tab"),
    (HEAD + "forward: |\n  if True:\n  §\ty = x\n", "tab"),
    (HEAD + "forward:\n  t = x\n  §y = t\n", "invalid formula", "write `|` after the key"),
    (HEAD + "forward: y = x + §z\n", "unknown name `z`"),
    (HEAD + 'forward: "t = x; y = t + §z"\n', "unknown name `z`"),
    (HEAD + "forward: >\n  y = x +\n  §z\n", "unknown name `z`"),
    (WHOLE + "name: §my-op\n", "not a valid name"),
    (WHOLE + "name: §_op\n", "cannot start with `_`"),
    (WHOLE + "name: §np\n", "name of an import"),
    ("inputs: §x, w\n" + TAIL, "not a valid name", "[a, b]"),
    ("inputs: [x, §lambda]\n" + TAIL, "Python keyword", "lambda_"),
    ("inputs: [x, §ef]\n" + TAIL, "`def`, a Python keyword"),
    ("inputs: [x, §x]\n" + TAIL, "declared twice"),
    ("inputs: [x, §dx]\n" + TAIL, "the gradient of `x`"),
    *(
        (f"inputs: [x, §{name}]\n" + TAIL, "keyword argument")
        for name in ("out", "backend", "seed")
    ),
    ("inputs: {x: {dtype: §float32}}\n" + TAIL, "unknown input dtype", "did you mean `float`?"),
    ("inputs: {§x: {along: 0}}\n" + TAIL, "the first input"),
    ("inputs: {x: {}, w: {along: §axis}}\n" + TAIL, "unknown axis attribute"),
    ("inputs: {x: {default: §None}}\n" + TAIL, "not a value of type float", "write null"),
    ("inputs: [x]\noutputs: {y: {dtype: §flaot32}}\nforward: y = x", "did you mean `float32`?"),
    ("inputs: [x]\noutputs: [§y]\nforward: z = x", "the output `y` is not assigned"),
    ("inputs: [x]\noutputs: [§y]\nforward: y = x, x", "not one array"),
    (WHOLE + "attrs: {p: §1.0}\n", "must be a map"),
    (WHOLE + "attrs: {§p: {default: 1}}\n", "has no type"),
    (WHOLE + "attrs: {p: {type: §flaot}}\n", "did you mean `float`?"),
    (WHOLE + "attrs: {p: {type: int, default: §1.5}}\n", "not a value of type int"),
    (WHOLE + "attrs: {§p: {type: enum}}\n", "`choices`"),
    (WHOLE + "attrs: {p: {type: enum, choices: [a], default: §b}}\n", "unknown choice `b`"),
    (WHOLE + "attrs: {q: {type: int, sets: §p = q}}\n", "no attribute to set"),
    (WHOLE + "attrs: {q: {type: int, sets: §1 - q}}\n", "one assignment"),
    (WHOLE + "attrs: {q: {type: int, §default: 1, sets: p = q}}\n", "has no default"),
    (WHOLE + "attrs: {p: {type: int}, q: {type: int, sets: p = §x}}\n", "cannot read an array"),
    (WHOLE + "require: [§x > 0]\n", "`require` cannot test an array"),
    (WHOLE + "require: [§n = 2]\n", "a requirement is a condition"),
    (WHOLE + 'require:\n  - §ndim(x) == 2, "note: no"\n', "must be text", "quotes"),
    (WHOLE + "saves: [§z]\n", "unknown input or output `z`"),
    (WHOLE + "saves: §[x, x]\n", "twice"),
    ("inputs: [x, w]\n" + TAIL + "saves: §[x]\n", "leaves out the input `w`"),
    (HEAD + "saves: [y]\n§forward: y = sin(x)", "the gradient needs `x`"),
    (WHOLE + "samples: {ranges: {x: §[2, 1]}}\n", "[low, high]"),
    (WHOLE + "samples: {shapes: [§[-1]]}\n", "cannot be negative"),
    (WHOLE + "§backward:\n", "`backward` is empty"),
    (WHOLE + "§backward: dz = dy\n", "the gradient `dx` is not assigned"),
    (WHOLE + "backward: §dx = x.dtype\n", "not a number"),
    (HEAD + "forward: y = x > 0\n§backward: dx = 1\n", "a float output"),
    ("inputs: {x: {}, w: {grad: no}}\n" + TAIL + "backward: §dw = dy", "an input that has none"),
    (WHOLE + "doc: " + "[" * 20 + "§" + "[" * 9 + "]" * 29, "nested deeper than the limit"),
]

FORMULAS = [
    ("y = §expp(x)", "unknown function `expp`", "did you mean `exp`?"),
    ("y = §ln(x)", "did you mean `log`?"),
    ("y = §np.exq(x)", "unknown function `exq`"),
    ("y = §np.pie", "did you mean `pi`?"),
    ("αβ = x\ny = αβ + §αβγ", "unknown name `αβγ`", "did you mean `αβ`?"),
    ("y = (x + 1) §^ 2", "`^` is not a power", "`**`"),
    ("y = x §@ x", "not part of the language"),
    ("y = x > 0 §and x < 1", "`and` cannot test an array", "(a > 0) & (b > 0)"),
    ("y = x > 0 §& x < 1", "not floats", "(a > 0) & (b > 0)"),
    ("y = not §x", "`not` cannot test an array", "`~`"),
    ("y = x if §x > 0 else 0", "`if` cannot test an array", "where("),
    ("if §x > 0:\n    y = x", "`if` cannot test an array", "where("),
    ("y = x if §mode else 0", "not a condition"),
    *((f"y = §max({args})", "maximum(a, b)") for args in ("x, x", "x, 0.0", "0, x", "p, 0")),
    ("y = §sum(x, 1.0)", "an axis must be an integer"),
    ("y = §sum(x, dim=1)", "unexpected keyword argument 'dim'", "v, axis, keepdims"),
    ("y = sum(x, axis=0, §axis=1)", "each keyword argument once"),
    ("y = §sum(x, 0, x > 0)", "must not depend on an array"),
    ("y = §exp(x, x)", "takes 1 argument"),
    ("y = §split(x, p, 0)", "the number of pieces"),
    ("y = §concat(x, 0)", "takes a list"),
    ("y = §concat([x.dtype], 0)", "not a number"),
    ("y = §cast(x, 16)", "takes a dtype"),
    ("y = §x.sum()", "only a function or an op can be called"),
    ("y = §x.shape", "size(v, axis)"),
    ("y = §x[x]", "an index must be an int"),
    ("y = dropout(x)[§2]", "no position among 2 values"),
    ("y = 1 + §dropout(x)", "2 values where one is needed"),
    ("§y, z = x", "2 names for 1 value"),
    ("y = §elu(x, x)", "is an attribute, and cannot be an array"),
    ("y = §gelu(x, 'fast')", "is one of 'none', 'tanh'"),
    ("y = §relu(None)", "takes one value"),
    ("y = §adamw(x, x, x, x, step=p)", "takes ints, not floats"),
    ("y = §x + None", "None is not a number"),
    ("y = §x * mode", "not a number"),
    ("y = x * §1j", "complex constants"),
    ("y = §[t for t in x]", "not part of the language"),
    ("y = x * (mode == §'fats')", "not one of the choices", "did you mean `fast`?"),
    ("y = x * (mode == §fast)", 'in quotes: "fast"'),
    ("y = x * (mode == §1)", "a choice in quotes"),
    ("y = x * (mode in §'fast')", "takes a tuple"),
    ("y = x * (p is §1)", "compares with None only"),
    ("y = §x if p else mode", "different kinds"),
    ("§x = x + 1", "cannot be assigned"),
    ("y = x\n§y[0] = 1", "only a name can be assigned"),
    ("if p:\n    t = x\ny = §t", "not assigned on every branch"),
    ("§for i in x: pass", "no loops"),
    ("§import os", "only assignments and `if`"),
    ("y = §(x + 1", "invalid formula"),
    ("y = x §− 1", "invalid character"),
    ("y = " + "-" * 200 + "§-x", "nested deeper than the limit"),
]
CASES = FILES + [(opdef(text, attrs=ATTRS), *words) for text, *words in FORMULAS]


@pytest.mark.parametrize("case", CASES, ids=[case[1] for case in CASES])
def test_the_message_has_the_place_the_line_a_caret_and_the_cause(case):
    marked, *words = case
    *above, before = marked[: marked.index("§")].split("\n")
    with pytest.raises(opgen.OpdefError) as caught:
        opgen.loads(marked.replace("§", ""))
    first, *rest = str(caught.value).split("\n")
    assert first.startswith(f"<string>:{len(above) + 1}:{len(before) + 1}: "), caught.value
    if marked != "§":
        assert rest[0][: rest[1].index("^")].endswith(before[-50:].replace("\t", " "))
    for each in words:
        assert each in first or each in rest[-1], caught.value


def test_formula_text_is_never_executed(tmp_path):
    with pytest.raises(opgen.OpdefError):
        opgen.loads(opdef(f"y = open({str(tmp_path / 'made')!r}, 'w')"))
    assert not list(tmp_path.iterdir())


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    "text",
    [
        WHOLE + "#" * limits.FILE_BYTES,
        ALIASES,
        opdef("y = x" + " + x\ny = x" * 50_000),
        opdef("y = " + "(" * 5000 + "x" + ")" * 5000),
        opdef("y = x" + " + x" * 5000),
        opdef("y = " + "-" * 50_000 + "x"),
    ],
    ids=["size", "aliases", "tokens", "brackets", "sum", "signs"],
)
def test_a_file_past_a_limit_is_refused(text):
    with pytest.raises(opgen.OpdefError, match="the limit of"):
        opgen.loads(text)


def chain(length, call):
    files = {f"f{n}.yaml": opdef("y = " + call.replace("f", f"f{n + 1}")) for n in range(length)}
    return files | {f"f{length}.yaml": opdef("y = sin(x)")}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (chain(40, "f(f(x))"), "more operations than the limit"),
        (chain(limits.CALL_DEPTH, "f(x)"), "calls nest deeper than the limit"),
        (
            chain(1, "f(x)") | {"f1.yaml": opdef("y = f0(x)")},
            "f1.yaml:4:7: a call cycle: f0 -> f1 -> f0",
        ),
        ({"a.yaml": WHOLE, "a.yml": WHOLE}, "two ops are named `a`"),
        ({"a.yaml": WHOLE, "b.yaml": WHOLE + "name: A"}, "b.yaml:4:7: two ops are named `A`"),
        ({"f.yaml": WHOLE, "f_grad.yaml": WHOLE}, "the name of the gradient of `f`"),
        ({"my op.yaml": WHOLE}, "not a valid op name"),
        ({"a.yaml": WHOLE + "doc: café"}, "a.yaml:4:9: the file is not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_of_a_folder_are_reported_beside_any_other(tmp_path, files, message):
    for name, text in (files | {"other.yaml": opdef("y = z")}).items():
        (tmp_path / name).write_text(text, "latin-1")
    with pytest.raises(opgen.OpdefError) as caught:
        folder.load_folder(tmp_path)
    assert message in str(caught.value)
    assert "other.yaml:4:7: unknown name `z`" in str(caught.value)
