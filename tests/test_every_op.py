"""The generic suite. Each opdef is tested on each back end that works, with no test of its own.

OPGEN_TEST_BACKENDS=cpu,cuda narrows the back ends; one that is named must work.
"""

import functools
import itertools
import os
import zlib

import numpy as np
import pytest

from opgen import ops, resources
from opgen.ir.dtypes import FLOATS
from opgen.language import library
from opgen.tools.check import cases, kernels, run, values
from opgen.tools.check.interpret import Interpreter
from opgen.tools.check.subject import Subject

NAMES = [path.stem for path in library.opdef_files(resources.OPDEFS)]
RANDOM = [name for name in NAMES if library.built_in()[name].draws]

# Rows and their lengths: around the vectors of 4 to 16 lanes, a warp, a block and a tile.
SIZES = [(1, 1), (5, 3), (3, 8), (2, 15), (3, 17), (2, 31), (2, 33), (1, 255), (2, 257), (1, 1025)]
MORE_SIZES = [(0, 4), (4, 0), (2, 16), (3, 64), (2, 1024), (1, 4099), (700, 5), (2, 20011)]
FORMS = list(itertools.product(FLOATS, cases.LAYOUTS))


@pytest.fixture(scope="module")
def backends():
    named = os.environ.get("OPGEN_TEST_BACKENDS", "").replace(",", " ").split()
    return kernels.working_backends(named)


@functools.cache
def subject_of(name):
    """The generated package's function, so that the committed code is what runs."""
    return Subject(getattr(ops, name))


@functools.cache
def branches_of(name):
    return cases.branch_cases(subject_of(name))


def turn(name, options):
    """One of the options. It depends on the name alone, so a new op moves no other op's case."""
    return options[zlib.crc32(name.encode()) % len(options)]


def assert_passes(subject, trials):
    report = run.run(subject, trials)
    assert not report.failures, report.message
    assert {tally.verdict for tally in report.summary().values()} == {"ok"}


def sized(subject, sizes):
    """An op whose shapes only its `samples` can tell is tried on those."""
    return cases.size_cases(subject, sizes) or branches_of(subject.name)[:1]


@pytest.mark.parametrize("name", NAMES)
def test_kernels_match_higher_precision(name, backends):
    subject = subject_of(name)
    # Sizes cost a pointwise op no new kernels, but each class of row length is one for a reduction.
    usual = branches_of(name)[0]
    (sample,) = values.draw(subject, usual, [values.Reach.ORDINARY])
    pointwise = Interpreter(subject.operation.forward, sample.arguments, 0).is_pointwise
    simple = pointwise and len(set(usual.shapes.values())) == 1 and name not in RANDOM
    chosen = [usual, *sized(subject, SIZES[1:] if simple else [turn(name, SIZES)])]
    assert_passes(subject, run.kernel_trials(subject, backends, chosen))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.exhaustive] * turn(n[::-1], (0, 1, 1))) for n in NAMES],
)
def test_another_branch_dtype_and_layout(name, backends):
    subject, (dtype, layout) = subject_of(name), turn(name, FORMS[1:])
    rotated = turn(name, branches_of(name))._replace(dtype=dtype, layout=layout)
    assert_passes(subject, run.kernel_trials(subject, backends, [rotated]))


@pytest.mark.parametrize("name", NAMES)
def test_each_branch_and_its_gradient(name):
    subject = subject_of(name)
    branches = branches_of(name)
    trials = run.kernel_trials(subject, ["numpy"], branches)
    trials += run.gradient_trials(subject, branches)
    assert_passes(subject, [trial._replace(reaches=trial.reaches[:2]) for trial in trials])


@pytest.mark.parametrize("name", NAMES)
def test_back_ends_agree(name, backends):
    subject = subject_of(name)
    (sample,) = values.draw(subject, branches_of(name)[0], [values.Reach.ORDINARY])
    first, *others = (
        subject.call("forward", sample.arguments, backend, sample.seed)
        for backend in ("numpy", *backends)
    )
    for other, (output, expected) in itertools.product(others, first.items()):
        if expected.dtype.kind == "f":
            margin = 1e-6 * np.max(np.abs(expected))
            np.testing.assert_allclose(other[output], expected, 1e-5, margin, strict=True)
        else:
            np.testing.assert_array_equal(other[output], expected, strict=True)


@pytest.mark.parametrize("name", RANDOM)
def test_masks_depend_on_the_seed_and_the_shape_alone(name, backends):
    """A mask that is not an output shows in the zeros of the first input's gradient."""
    subject = subject_of(name)
    usual = branches_of(name)[0]
    masks = []
    for (dtype, layout), backend in itertools.product(
        [("float32", "contiguous"), turn(name, FORMS[1:])], backends
    ):
        (sample,) = values.draw(subject, usual._replace(dtype=dtype), [values.Reach.ORDINARY])
        arguments = {
            key: cases.LAYOUTS[layout](x) if isinstance(x, np.ndarray) else x
            for key, x in sample.arguments.items()
        }
        outputs = subject.call("forward", arguments, backend, seed=2**63 + 5)
        found = [value for value in outputs.values() if value.dtype.kind in "biu"]
        if not found and subject.operation.differentiable:
            gradients = subject.call("backward", arguments | outputs, backend, seed=2**63 + 5)
            found = [next(iter(gradients.values())) != 0]
        masks.append(found)
    for other in masks[1:]:
        np.testing.assert_equal(other, masks[0])


@pytest.mark.sweep
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_opgen_check_passes(name, backends):
    report = run.check_op(subject_of(name), backends)
    assert not report.failures, report.message


@pytest.mark.sweep
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_every_layout_and_size(name, backends):
    """In one dtype for each op: `opgen check`, above, has been through all four."""
    subject, dtype = subject_of(name), turn(name, FLOATS)
    chosen = [
        case._replace(dtype=dtype, layout=layout)
        for case in sized(subject, SIZES + MORE_SIZES)
        for layout in cases.LAYOUTS
    ]
    assert_passes(subject, run.kernel_trials(subject, backends, chosen))
