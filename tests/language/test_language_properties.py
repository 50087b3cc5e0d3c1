"""Seeded random formulas and mutations, pasted gradients, and long formulas."""

import random
import re

import ml_dtypes
import numpy as np
import pytest
import taped
from language_support import as_tuple, block, close, finite_differences, opdef
from language_support import random as normal
from random_formulas import laid_out, random_case

import opgen
from opgen import resources
from opgen.codegen.build import package_files
from opgen.codegen.formula import gradient_formula
from opgen.language import folder, library
from opgen.language.definition import REQUIRED
from opgen.tools.samples import Sampler

# Each is finite for any finite arguments, and its kinks are too rare to be hit.
FORMS = """
    A + B; A - B; A * B; -A; A / (2 + B ** 2); tanh(A); sin(A); atan(A); erf(A); sigmoid(A)
    1 / (1 + exp(-A)); log(1 + exp(tanh(A))); exp(cos(A)) - 1; sqrt(1 + A * A); abs(A + 0.37)
    (1.5 + sin(A)) ** cos(B); logaddexp(A, B); hypot(A, 1); maximum(A, B + 0.13)
    clip(A, -0.71, 0.83); where(A > 0.21, B, C); where(A > 0.29, log(A) * B, C)
    A if flag else B; A * p; gelu(A); elu(A, p)
    mean(A + x, -1); max(A + x, 0); A - logsumexp(B + x, 1); softmax(A * x); A * uniform(); A * w
    dropout(A, 0.3)[0] * x; dropout(b, 0.3)[0] * A; bias_dropout_add(b, w, A, 0.3) * B
    A * index(x, 1); concat(split(A + x, 2, 1), 1, interleaved=True); sum(A * x) / 12
"""
FORMS = re.split(r"; |\n +", FORMS.strip())


def random_opdef(seed, statements=10):
    rng, names, lines = random.Random(seed), ["x", "b", "w"], []
    for at in range(statements):
        chosen = {letter: rng.choice([*names, *names[-2:] * 2]) for letter in "ABC"}
        lines.append(f"t{at} = {rng.choice(FORMS).translate(str.maketrans(chosen))}")
        names.append(f"t{at}")
    lines.append(f"y = {' + '.join(names[-4:])} + x * uniform()")
    attrs = "{p: {type: float}, flag: {type: bool}}"
    return opdef("\n".join(lines), "{x: {}, b: {}, w: {along: 0}}", attrs=attrs)


def sample(seed):
    arrays = [normal(*shape, seed=seed) for shape in ((3, 4), (4,), (3,))]
    return arrays, normal(3, 4, seed=seed + 1000), {"p": 0.6, "flag": seed % 2, "seed": seed}


def pasted(text):
    return opgen.loads(text + block("backward", gradient_formula(folder.load_text(text))))


@pytest.mark.parametrize("seed", range(40))
def test_random_gradients_match_finite_differences_and_can_be_pasted_back(seed):
    text, (arrays, dy, keys) = random_opdef(seed), sample(seed)
    function, keys = opgen.loads(text), keys | {"backend": "numpy"}
    expected = finite_differences(lambda *args: (function(*args, **keys) * dy).sum(), arrays)
    derived = function.grad(*arrays, dy, **keys)
    for actual, again, wanted in zip(derived, pasted(text).grad(*arrays, dy, **keys), expected):
        close(actual, wanted, 1e-5, 1e-6, text)
        close(again, actual, 1e-11, 1e-12, text)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(2, 30))]
)
def test_random_formulas_agree_across_back_ends(backend, seed):
    text, (arrays, dy, keys) = random_opdef(seed), sample(seed)
    function = opgen.loads(text)
    found, expected = (
        [function(*arrays, **keys, backend=name), *function.grad(*arrays, dy, **keys, backend=name)]
        for name in (backend, "numpy")
    )
    for actual, wanted in zip(found, expected):
        close(actual, wanted, 1e-10, 1e-11, text)


def largest(arrays):
    return max(np.max(np.abs(each), where=np.isfinite(each), initial=1) for each in arrays)


def check_against_the_tape(seed, backend):
    case = random_case(seed)
    function, arrays, axis = opgen.loads(case.text), case.arrays, case.attrs["axis"]
    floats = {name: arrays[name] for name in "xbcw" if arrays[name] is not None}
    leaves = {name: taped.Value(array) for name, array in arrays.items() if array is not None}
    names = arrays | leaves | case.attrs
    if "w" in leaves:
        others = [at for at in range(arrays["x"].ndim) if at != axis % arrays["x"].ndim]
        names["w"] = taped.moved(lambda w: np.expand_dims(w, others), leaves["w"])
    dtypes = {array.dtype for array in floats.values()}
    promoted = (
        next(iter(dtypes))
        if len(dtypes) == 1
        else np.dtype("f8" if np.dtype("f8") in dtypes else "f4")
    )
    with np.errstate(all="ignore"):
        names = taped.run(case.lines, names)
        outputs = [names["y"], names["z"]]
        dys = [case.rng.standard_normal(each.data.shape) for each in outputs]
        dys = [laid_out(np.array(each, promoted), case.rng) for each in dys]
        cotangents = taped.cotangents(list(zip(outputs, dys)))

    # A rounding is as large as the largest value, and is magnified by the steepest slope.
    scale = largest(each.data for each in cotangents) * largest(cotangents.values())
    slack = 4 * scale * np.finfo("f8" if dtypes == {np.dtype("f8")} else "f4").eps

    def compare(actual, expected, dtype):
        assert actual.dtype == dtype, case
        limits = ml_dtypes.finfo(dtype)
        expected = np.where(
            abs(expected) > float(limits.max), np.copysign(np.inf, expected), expected
        )
        close(actual, expected, float(limits.eps), slack, str(case))

    keys = case.attrs | {"backend": backend}
    for actual, output in zip(function(**arrays, **keys), outputs, strict=True):
        compare(actual, output.data, promoted)
    for name, actual in zip("xbcw", function.grad(*arrays.values(), *dys, **keys), strict=True):
        if name not in floats:
            assert actual is None
            continue
        expected = cotangents.get(leaves[name], np.zeros(floats[name].shape))
        # The mean of an empty axis is NaN, which the tape spreads through untaken branches too.
        compare(
            actual, np.where(np.isnan(expected), np.float64(actual), expected), floats[name].dtype
        )


def seeds(quick, stop):
    slow = (pytest.param(n, marks=pytest.mark.exhaustive) for n in range(quick, stop))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


@pytest.mark.sweep
@seeds(100, 600)
def test_random_calls_on_numpy_match_float64(seed):
    check_against_the_tape(seed, "numpy")


@pytest.mark.sweep
@seeds(2, 8)
def test_random_calls_match_float64(backend, seed):
    check_against_the_tape(1000 + seed, backend)


@pytest.mark.parametrize(
    "forward",
    [
        "y = dropout(b, 0.5)[0] * x",
        "y = drop_path(b, 0.5) * dropout(dropout(w)[0])[0] * x",
        "first, second = split(x, 2, 1)\ny = dropout(first)[0] * second",
        "y = x * bias_dropout_add(sum(x, 0), sum(x, 1), 1.0, 0.5)",
    ],
)
def test_a_called_ops_draw_keeps_its_shape_when_pasted_back(forward):
    text = opdef(forward, "{x: {}, b: {}, w: {along: 0}}")
    arrays, keys = sample(1)[0], {"seed": 1, "backend": "numpy"}
    derived = opgen.loads(text).grad(*arrays, 1.0, **keys)
    for again, actual in zip(pasted(text).grad(*arrays, 1.0, **keys), derived):
        close(again, actual)


DIFFERENTIABLE = [name for name, op in library.built_in().items() if op.differentiable]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_library_ops_derived_gradient_can_be_pasted_back(name):
    text = re.sub(r"(?ms)^backward:.*", "", (resources.OPDEFS / f"{name}.yaml").read_text("utf-8"))
    text = re.sub(r"(?m)^saves:.*", "", text)
    function, again = opgen.loads(text), pasted(text)
    sampler, rng = Sampler(folder.load_text(text)), np.random.default_rng(0)
    definition = sampler.definition
    choices = [(each.name, choice) for each in definition.attrs for choice in each.choices]
    choices += [(each.name, not each.default) for each in definition.attrs if each.type == "bool"]
    for case, keys in enumerate([{}, {}, *({key: value} for key, value in choices)]):
        keys = sampler.defaults | keys
        hinted = sampler.hinted(keys) or [sampler.shapes(keys, 32)]
        shapes = hinted[case % len(hinted)]
        types = dict.fromkeys(shapes, "float64")
        drawn = sampler.arrays(keys, shapes, sampler.ranges(keys, shapes), types, rng)
        arrays = [
            None if case == 1 and each.default is not REQUIRED else drawn[each.name]
            for each in definition.inputs
        ]
        keys |= {"backend": "numpy"} | ({"seed": 5} if "uniform" in text else {})
        results = as_tuple(function(*arrays, **keys))
        dys = [rng.standard_normal(y.shape) for y in results if y.dtype == float]
        found, expected = (as_tuple(f.grad(*arrays, *dys, **keys)) for f in (again, function))
        for actual, wanted in zip(found, expected, strict=True):
            if actual is not None or wanted is not None:
                close(actual, wanted, 1e-11, 1e-13, str(keys))


PIECES = [
    *str.split(
        "( ) [ ] { } , : = == - * ** / & ~ . \" ' # | > @ \\ \t \n 0 -1 2.5 1e999 é \x00", " "
    ),
    *str.split(
        "x y dx dy p axis mode weight None True null if else not and in is x.dtype float16 'a'", " "
    ),
    *str.split(
        "sum max split concat cast size index where clip uniform() dropout(x) () (0,1) int enum",
        " ",
    ),
]


@pytest.mark.parametrize("seed", range(8))
def test_mutated_text_raises_only_opdef_error(seed):
    rng, outcomes = random.Random(seed), set()
    texts = [path.read_text("utf-8") for path in library.opdef_files(resources.OPDEFS)]
    for _ in range(100):
        tokens = re.findall(r"\w+|\s+|.", re.sub(r"doc:.*\n(  .*\n)*", "", rng.choice(texts)))
        at = rng.choice([at for at, token in enumerate(tokens) if token.strip()][::-1][:120])
        tokens[at : at + rng.choice([0, 1, 1, 1, 3])] = [rng.choice([*PIECES, *tokens, ""])]
        try:
            package_files([folder.load_text("".join(tokens))])
            outcomes.add("built")
        except opgen.OpdefError as problem:
            assert re.match(r"<string>:\d+:\d+: \S", str(problem))
            outcomes.add("refused")
    assert outcomes == {"built", "refused"}


STEPS = ["sin(y) * x + N", "where(y > N, y * x, x - y)", "y * N if flag else x - y"]


def long_opdef(statements):
    lines = [f"y = {STEPS[n % 3].replace('N', str(1 / (n + 2)))}" for n in range(statements)]
    return opdef("\n".join(["y = x", *lines]), attrs="{flag: {type: bool}}")


def test_generated_code_grows_linearly_with_a_formula():
    short, long = (package_files([folder.load_text(long_opdef(n))]) for n in (200, 2000))
    for name in ("op.py", "cpu/op.cpp", "cuda/op.cu"):
        assert 2000 < long[name].count("\n") < 11 * short[name].count("\n")
        assert len(long[name]) < 12 * len(short[name])
