"""The plans and the machine code of the ops that look up, scan and rank, at the sizes of models."""

import inspect
import re

import ml_dtypes
import numpy as np
import pytest
from test_machine_code import machine_code

import opgen
from opgen import ops

TOKENS = 8192


def calls(dtype):
    """Each op's arguments and attributes. The arrays are never touched."""

    def real(*shape):
        return np.empty(shape, dtype)

    x, ids, steps = real(TOKENS, 4096), np.empty(TOKENS, np.int64), real(8, 2048, 2048)
    return {
        "embedding": ([ids, real(50257, 4096)], {}),
        "cumsum": ([x], {}),
        "cumsum:odd": ([real(64, 50257)], {}),
        "cumsum:columns": ([x], {"axis": 0}),
        "logcumsumexp": ([x], {}),
        "logcumsumexp:columns": ([x], {"axis": 0}),
        "gated_recurrence": ([steps, steps], {}),
        "gated_recurrence:columns": ([steps, steps], {"axis": 1}),
        "causal_conv1d": ([steps, real(2048, 4), real(2048)], {"activation": "silu"}),
        "rope_cached": ([real(TOKENS, 32, 128), real(TOKENS, 64), real(TOKENS, 64), ids], {}),
        "group_norm": ([real(16, 512, 32, 32), real(512), real(512)], {"num_groups": 32}),
        "silu_and_mul": ([x], {}),
        "quantize_int8": ([x], {}),
        "quantize_fp8": ([x], {}),
        "dequantize_nf4": ([np.empty((4096, 2048), np.uint8), real(4096, 64)], {}),
        "topk_softmax": ([real(TOKENS, 128)], {"k": 8}),
        "kv_cache_write": ([real(65536, 8, 128), ids, real(TOKENS, 8, 128)], {}),
    }


def forward(name, dtype=ml_dtypes.bfloat16):
    arrays, attributes = calls(dtype)[name]
    return opgen.show(getattr(ops, name.partition(":")[0]), *arrays, **attributes)


def backward(name, dtype):
    (arrays, attributes), op = calls(dtype)[name], getattr(ops, name.partition(":")[0])
    others = {"embedding": (TOKENS, 4096), "silu_and_mul": (TOKENS, 2048)}
    others |= {"dequantize_nf4": (4096, 4096), "topk_softmax": (TOKENS, 8)}
    result = np.empty(others.get(name, arrays[0].shape), dtype)
    given = dict(zip(inspect.signature(op).parameters, arrays)) | attributes
    given["experts"] = np.empty((TOKENS, 8), np.int64)
    wanted = inspect.signature(op.grad).parameters.values()
    arguments = {
        p.name: given.get(p.name, result) for p in wanted if p.name in given or p.default is p.empty
    }
    return opgen.show(op.grad, **arguments)


def spills(usage):
    return set(re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)) - {("0", "0")}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_the_forwards_read_their_inputs_once(dtype):
    for name in calls(dtype).keys() - {"topk_softmax", "kv_cache_write"}:
        assert float(forward(name, dtype).splitlines()[1].split()[2]) == 1, name


@pytest.mark.parametrize("name", ["cumsum", "cumsum:odd", "cumsum:columns", "gated_recurrence"])
def test_many_threads_share_a_scan(name):
    assert int(re.search(r"using Scanners = ScanTeams<Loops, (\d+)", forward(name))[1]) >= 32


def test_a_scatter_into_few_columns_fills_the_card():
    source = opgen.show(ops.embedding_grad, np.empty(TOKENS, int), *np.empty((2, TOKENS, 64), "f"))
    assert int(re.search(r"columns, (\d+) block", source)[1]) >= 132


def test_an_index_that_a_row_shares_keeps_the_widest_loads_and_stores(tmp_path):
    names = ["embedding", "cumsum:odd", "kv_cache_write"]
    usage, code = machine_code([*map(forward, names)], "sm_90", tmp_path)
    assert not spills(usage) and len(code) == 4  # Without `out=`, the cache is copied first.
    assert all("LDG.E.128" in each and "STG.E.128" in each for each in code.values())
    for at in 0, 3:  # Nothing else is moved but the index.
        assert set(re.findall(r"\b(?:LDG|STG)\.E\S*", code[at])) == {
            "LDG.E.64",
            "LDG.E.128",
            "STG.E.128",
        }
    assert "SHFL.UP" in code[1]


@pytest.mark.sweep
@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(3))
def test_nothing_spills_and_no_addition_is_atomic(part, tmp_path):
    dtype = ml_dtypes.bfloat16  # Its packs have the most elements.
    names = list(calls(dtype))[part::3]
    sources = [forward(name, dtype) for name in names]
    sources += [backward(name, dtype) for name in names if not name.startswith("quantize")]
    usage, code = machine_code(sources, "sm_90", tmp_path)
    assert not spills(usage)
    assert not any(re.search(r" (ATOM|RED)[GS]?\.", each) for each in code.values())
