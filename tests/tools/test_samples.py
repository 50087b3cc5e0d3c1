"""Shapes that fit and indices that are valid, found with no hints."""

import numpy as np
import pytest

from opgen.language import folder
from opgen.tools.samples import Sampler, example
from tests.tools.test_check_verdicts import opdef

ELEMENTS = 2**16
IDS = "{ids: {dtype: int}, table: {}}"


def found(forward, inputs="[x]", elements=ELEMENTS, given=None, **attrs):
    declared = ", ".join(f"{name}: {{type: int, default: {n}}}" for name, n in attrs.items())
    operation = folder.load_text(opdef(forward, inputs=inputs, attrs=f"{{{declared}}}"))
    return example(operation, elements, attrs=given)


@pytest.mark.parametrize("lookup", ["table[ids]", "gather(table, expand_dims(ids, -1), -2)"])
def test_ids_name_rows_all_over_a_table_that_has_the_size(lookup):
    ids, table = found(f"y = {lookup}", IDS).values()
    assert table.shape == (64, 1024)
    assert ids.ndim == 1
    assert ELEMENTS / 2 <= table[ids].size <= ELEMENTS
    assert 0 <= ids.min() < 16 < 48 < ids.max() < 64


@pytest.mark.parametrize(
    ("index", "low", "high"),
    [("ids // 16", 0, 16383), ("ids - 1", 1, 1024), ("2 * ids + 1", 0, 511)],
)
def test_an_index_that_is_computed_with_stays_inside(index, low, high):
    ids = found(f"y = gather(table, {index}, -1)", IDS)["ids"]
    assert low <= ids.min() <= low + 3
    assert high - 3 <= ids.max() <= high


def test_two_inputs_that_add_up_to_an_index_stay_inside():
    inputs = "{x: {}, page: {dtype: int}, offset: {dtype: int}}"
    x, page, offset = found("y = x[page * 4 + offset]", inputs).values()
    assert len(x) / 2 < np.max(page * 4 + offset) < len(x)


def test_codes_fill_a_constant_table():
    codes = found("y = [0.5, 1, 2, 3, 4, 5, 6, 7, 8][codes]", "{codes: {dtype: int}}")["codes"]
    assert set(codes.flat) == set(range(9))


def test_slots_that_are_promised_to_be_unique_are():
    write = "y = scatter(cache, expand_dims(slot, (-2, -1)), k, -3, unique=True)"
    cache, slot, k = found(write, "{cache: {}, slot: {dtype: int}, k: {}}", 2**20).values()
    assert k.shape == (len(slot), *cache.shape[1:])
    assert len(set(slot)) == len(slot) > len(cache) / 2
    assert set(slot) <= set(range(len(cache)))


def test_unique_indices_need_differ_only_within_a_row():
    inputs = "{base: {}, i: {dtype: int}, v: {}}"
    _, i, _ = found("y = scatter(base, i, v, -1, unique=True)", inputs).values()
    assert i.min() >= 0
    assert all(len(set(row)) == len(row) > 100 for row in i)


def test_a_window_is_narrow_and_a_state_is_small():
    lag = "lag = expand_dims(size(w, -1) - 1 - index(w, -1), -1)"
    taps = "y = sum(shift(expand_dims(x, -2), lag, -1) * expand_dims(w, -1), -2, keepdims=False)"
    assert found(f"{lag}; {taps}", "[x, w]")["w"].shape == (64, 4)
    scan = found("y = sum(recur(A, u[..., None] * B[..., None, :], -3), -1)", "[u, A, B]")
    assert (scan["A"].shape, scan["B"].shape) == ((1024, 4), (64, 4))
    assert np.abs(scan["A"]).max() <= 1


def test_rows_hold_whole_groups_and_each_has_a_scale():
    scaled = "y = flatten(unflatten(x, -1, (-1, width)) * scale[..., None], -2)"
    for width in (96, 7):
        x, scale, _ = found(scaled, "[x, scale]", given={"width": width}, width=96).values()
        assert x.shape == (len(scale), scale.shape[1] * width)
        assert ELEMENTS <= x.size < 1.1 * ELEMENTS


@pytest.mark.parametrize("k", ["many", 2.5, None])
def test_a_value_that_an_attribute_cannot_take_is_left_for_the_op_to_refuse(k):
    assert found("y = argtopk(x, k, -1)", given={"k": k}, k=3)["k"] == 3


@pytest.mark.parametrize("forward", ["y = argtopk(x, n, -1)", "y = x[..., n:]"])
def test_a_short_row_is_made_long_enough(forward):
    assert found(forward, elements=256, n=32)["x"].shape[-1] > 32


def test_an_index_that_is_sliced_lines_up_with_its_source():
    inputs = "{x: {}, t: {dtype: int}}"
    x, t = found("y = gather(x[:, :-1], t[:, 1:, None], -1)[..., 0]", inputs).values()
    assert t.shape == x.shape[:-1]


@pytest.mark.parametrize(("k", "n"), [(0, 2), (-1, 2), (33, 2), (2, 0), (2, -1)])
def test_counts_that_suit_no_shape_are_refused_without_a_search(k, n):
    forward = "y = argtopk(unflatten(x + b, -1, (n, -1)), k, -1)"
    text = opdef(forward, inputs="[x, b]", attrs="{k: {type: int}, n: {type: int}}")
    sampler = Sampler(folder.load_text(text))
    assert sampler.attributes_allowed({"k": 32, "n": 3})
    assert not sampler.attributes_allowed({"k": k, "n": n})
