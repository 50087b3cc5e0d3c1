"""Plans that were made on recorded ints, against the concrete planner and the NumPy back end."""

import numpy as np
import pytest
import recorded_plans
from export_calls import (
    assert_agree,
    draw_call,
    draw_numbers,
    draw_sizes,
    forward_arguments,
    stored,
)
from export_flags import order_of
from indexing_cases import case, is_int
from random_indexing import random_case

from opgen.ir import dtypes
from opgen.language import folder, library
from opgen.plan.machines import CpuModel
from opgen.runtime.native import loader
from opgen.runtime.op import op_of
from opgen.tools.export import flags, search
from opgen.tools.export.entry import entries

pytestmark = pytest.mark.skipif(not loader._extension_recipe(), reason="needs Python.h")

QUICK = ["rms_norm", "glu", "dropout", "embedding"]
SLOW = [pytest.mark.exhaustive, pytest.mark.sweep]
EVERY_OP = [pytest.param(n, marks=() if n in QUICK else SLOW) for n in library.built_in()]


def concrete_call(entry, sizes, numbers):
    """As Python checks it, with no data."""
    given = forward_arguments(entry, sizes, numbers, lambda s, kind: (s, stored(kind, "float32")))
    call, found = entry.forward.prepare(given)
    if entry.gradient:
        given = entry.gradient.arguments(entry.forward, given, found.outputs, found.outputs)
        call, found = entry.function.prepare(given)
    return call, found


def concrete_launches(entry, call, found, tasks):
    def dense(signature):
        size = signature and dtypes.ITEM_BYTES[signature[1]]
        return signature and tuple(
            size * int(np.prod(signature[0][at + 1 :])) for at in range(len(signature[0]))
        )

    given = dict(zip(entry.function.graph.parameters, call.signatures))
    strides = {node: dense(given[node]) for node in entry.inputs}
    plan = call.plan("cpu", strides, [*map(dense, found.outputs)], cpu=CpuModel(tasks))
    return [
        (e.variant, [e.tasks, *e.block, e.parallel, e.scratch], e.params.words)
        for e in plan.launches
    ]


def exported_launches(candidate, words):
    rest = words[len(candidate.words[0]) + len(candidate.words[1]) :]
    for variant, group in zip(candidate.variants, candidate.words[2:]):
        own, rest = rest[: len(group)], rest[len(group) :]
        yield variant, own[:5], [*np.uint64([n % 2**64 for n in own[7:][: own[5]]]).view(np.int64)]


@pytest.mark.parametrize("name", EVERY_OP)
def test_plans_take_the_calls_that_python_takes_and_launch_what_it_launches(name):
    """Every valid call has a plan. Where a plan's wishes are met too, it is Python's very plan."""
    rng = np.random.default_rng(1)
    for entry in entries(order_of(name)):
        plans, same = search.plans(entry, "float32", "cpu"), 0
        for at in range(80):
            sizes, numbers = draw_sizes(entry, rng, large=at % 3 == 0), draw_numbers(entry, rng)
            tasks = int(rng.choice([4, 12, 64]))
            serving = recorded_plans.serving(entry, plans.running, sizes, numbers, tasks)
            try:
                call, found = concrete_call(entry, sizes, numbers)
            except ValueError:
                assert not serving, (sizes, numbers)
                continue
            assert serving, (sizes, numbers)
            for candidate, words, slots in serving:
                shapes = recorded_plans.output_shapes(entry, candidate, slots)
                assert shapes == [each[0] for each in found.outputs if each], (sizes, numbers)
                if slots[candidate.cost_slot] == 0:
                    expected = concrete_launches(entry, call, found, tasks)
                    assert [*exported_launches(candidate, words)] == expected, (sizes, numbers)
                    same += 1
        assert same


def check_results(order, target, whole=False, most_kernels=4):
    """Of every plan whose guards hold, however badly it suits the sizes."""
    rng = np.random.default_rng(2)
    for entry in entries(order):
        plans, runs = search.plans(entry, "float32", target), 0
        kernels = set(plans.typical.variants)
        for at in range(60):
            sizes = draw_sizes(entry, rng)
            if whole and at % 2:  # Their names are the sizes that the formula was written for.
                sizes = {
                    name: int(name[1:]) if rng.random() < 0.7 else n for name, n in sizes.items()
                }
            if np.prod([*sizes.values()], dtype=float) > 5e4:
                continue
            call = draw_call(entry, "float32", sizes, draw_numbers(entry, rng), rng, whole)
            offset = int(rng.random() < 0.3)
            machine = 4 if target == "cpu" else 1 - offset
            serving = recorded_plans.serving(entry, plans.running, sizes, call.numbers, machine)
            assert bool(serving) != isinstance(call.expected, Exception), sizes
            for candidate, words, slots in serving:
                if (
                    kernels.issuperset(candidate.variants)
                    or len({*kernels, *candidate.variants}) <= most_kernels
                ):
                    kernels.update(candidate.variants)
                    found = recorded_plans.run(
                        entry, target, candidate, words, slots, call.inputs, offset
                    )
                    assert_agree(found, call.expected, (entry.name, sizes, call.numbers))
                    runs += 1
        assert runs


def order_of_case(found):
    """Each size but 1 gets a name."""
    shapes = {name: s[0] if is_int(s) else s for name, s in found.shapes.items()}
    texts = [
        f"{name}={','.join('1' if n == 1 else f'N{n}' for n in s)}" for name, s in shapes.items()
    ]
    return flags.orders([op_of(found.op())[0].operation], texts, [])[0]


def test_a_plan_is_right_for_sizes_unlike_its_own():
    check_results(order_of("glu"), "cpu", most_kernels=1)


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "name",
    [
        "layer_norm",
        "cross_entropy",
        "embedding",
        "group_norm",
        "rope",
        "logcumsumexp",
        "dropout2d",
        "topk_softmax",
        "quantize_int8",
    ],
)
def test_results_of_ops(name, target):
    check_results(order_of(name), target)


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(9))
def test_results_of_random_formulas(seed):
    check_results(order_of_case(random_case(seed, 3)), "cpu", whole=True, most_kernels=0)


@pytest.mark.parametrize(
    ("formula", "shape", "calls"),
    [
        ("unflatten(flatten(x, 0), 0, (11, 7))", (2, 3), [(7, 11), (11, 7), (1, 77)]),
        ("concat([-x[1::2], x[::2]], 0, interleaved=True)", (2,), [(64,), (2,), (0,)]),
        ("unflatten(split(x, 3, 0)[0], 0, (-1, 128))", (2,), [(384,), (1536,)]),
        ("x[5000::100] * arange(37)", (2,), [(8601,), (8700,), (5001,)]),
        ("x[5:1000:3]", (2,), [(n,) for n in (0, 5, 6, 8, 9, 999, 1000, 1001, 2**40)]),
        ("x if size(x, 0) == 123456 else -x", (2,), [(123456,), (123457,), (1,)]),
    ],
)
def test_sizes_that_the_formula_singles_out_have_plans(formula, shape, calls):
    for entry in entries(order_of_case(case(formula, x=shape))):
        plans = search.plans(entry, "float32", "cpu")
        for sizes in (dict(zip(entry.sizes, each)) for each in calls):
            (candidate, _, slots), *_ = recorded_plans.serving(entry, plans.running, sizes, [])
            expected = [each[0] for each in concrete_call(entry, sizes, [])[1].outputs]
            assert recorded_plans.output_shapes(entry, candidate, slots) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("formula", "numbers"),
    [
        ("x - mean(x, a) * b", [(-2, 3), (1, 2**63 - 1)]),
        ("x[a:b]", [(1, -1), (-(2**63), 2**63 - 1), (5, 2)]),
        ("unflatten(x[:, : a * b], 1, (a, b))", [(2, 3), (1, 1), (4, 2)]),
        ("x + (a * 6364136223846793005 + b) % 7", [(2**62 + 5, -3)]),
        ("x if a == 9223372036854775807 else x * b", [(2**63 - 1, 2), (0, 2)]),
    ],
)
def test_int_attributes_mean_what_they_mean_in_python(formula, numbers):
    attrs = "attrs: {a: {type: int}, b: {type: int}}"
    operation = folder.load_text(f"inputs: [x]\noutputs: [y]\n{attrs}\nforward: |\n  y = {formula}")
    entry, sizes = entries(flags.orders([operation], ["x=T,8"], [])[0])[0], {"T": 6}
    running = search.plans(entry, "float32", "cpu").running
    for given in numbers:
        call = draw_call(entry, "float32", sizes, given, np.random.default_rng(0))
        best, *_ = recorded_plans.serving(entry, running, sizes, given)
        assert_agree(recorded_plans.run(entry, "cpu", *best, call.inputs), call.expected, given)


def test_a_chain_of_tests_on_a_float_takes_one_kernel_for_each_branch():
    branches = " else ".join(f"x * {n} if a < {n}" for n in range(2, 12))
    text = (
        f"inputs: [x]\noutputs: [y]\nattrs: {{a: {{type: float}}}}\nforward: y = {branches} else x"
    )
    entry = entries(flags.orders([folder.load_text(text)], ["x=N"], [])[0])[0]
    running = search.plans(entry, "float32", "cpu").running
    served = [
        recorded_plans.serving(entry, running, {"N": 9}, [a + 0.5])[0][0] for a in range(1, 12)
    ]
    assert (
        len({each.variants for each in served})
        == len({v for e in running for v in e.variants})
        == 11
    )


@pytest.mark.slow
def test_rows_of_any_length_keep_a_fitting_team_on_a_gpu():
    entry = entries(order_of("rms_norm"))[0]
    running = search.plans(entry, "bfloat16", "cuda").running
    for length in 64, 768, 1024, 3584, 5120, 8192:
        sizes = {"B": 1, "T": 2048, "D": length}
        (variant,) = recorded_plans.serving(entry, running, sizes, [1e-6], 1)[0][0].variants
        threads = variant.threads
        assert threads.whole and threads.index_type == "int"
        assert length <= threads.team * threads.steps * threads.pack < 2 * length
