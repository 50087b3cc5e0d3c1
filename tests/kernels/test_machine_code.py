"""What the real nvcc makes of every op."""

import inspect
import itertools
import re
import subprocess

import pytest

import opgen
from benchmarks import sass
from opgen.codegen.code import Code
from opgen.language import library
from opgen.runtime.cuda.nvcc import Nvcc, find_nvcc
from opgen.runtime.op import op_of
from opgen.tools.samples import example

SWEPT = pytest.mark.exhaustive, pytest.mark.sweep
NAMES = list(library.built_in())
HEADLINE = ["elu", "gelu", "dropout", "dropout3d", "bias_dropout_add", "softmax", "layer_norm"]


def compile_cubin(source, arch):
    return Nvcc().compile(source, arch, "cubin")


def tool(name):
    try:
        return sass.tool(name)
    except opgen.BackendUnavailable as problem:
        pytest.skip(str(problem))


def source_of(function, arguments):
    bound = inspect.signature(function).bind(**arguments)
    return opgen.show(function, *bound.args, target="cuda", **bound.kwargs)


def kernels(name, dtype):
    """The sources of the forward and the gradient, on large contiguous arrays."""
    op = getattr(opgen.ops, name)
    operation = op_of(op)[0].operation
    arguments = example(operation, 1 << 18, dtype)
    sources = [source_of(op, arguments)]
    if operation.differentiable:
        results = op(**arguments, backend="numpy")
        results = results if isinstance(results, tuple) else (results,)
        for output, result in zip(operation.definition.outputs, results):
            arguments |= {output.name: result, f"d{output.name}": result}
        wanted = [node.param[0] for node in operation.backward.graph.parameters]
        given = {key: arguments[key] for key in wanted if key in arguments}
        sources.append(source_of(op.grad, given))
    return sources


def machine_code(sources, arch, folder):
    """Compiles the kernels as one file, which takes little longer than one of them."""
    try:
        find_nvcc()
    except opgen.BackendUnavailable as problem:
        pytest.skip(str(problem))
    text = "#include <cuda_bf16.h>\n#include <cuda_fp16.h>\n"
    numbers = itertools.count()
    for at, source in enumerate(sources):
        source = re.sub(r"OPGEN_\w*CUH", rf"\g<0>_{at}", source)
        source = re.sub(
            r"(__launch_bounds__\(\d+\)) \w+", lambda m: f"{m[1]} kernel_{next(numbers)}", source
        )
        text += f"namespace copy_{at} {{\n{source}\n}}\n"
    cubin = folder / f"{arch}.cubin"
    cubin.write_bytes(compile_cubin(text, arch))
    usage = subprocess.check_output([tool("cuobjdump"), "-res-usage", cubin], text=True)
    listing = subprocess.check_output([tool("nvdisasm"), "-c", cubin], text=True)
    parts = re.split(r"^\.text\.kernel_(\d+):$", listing, flags=re.M)
    code = dict(zip(map(int, parts[1::2]), parts[2::2]))
    assert sorted(code) == list(range(next(numbers)))
    return usage, code


def check(names, dtype, arch, folder):
    sources = [(name, source) for name in names for source in kernels(name, dtype)]
    usage, code = machine_code([source for _, source in sources], arch, folder)
    drivers = re.compile(r"^struct Params.*?__global__", re.M | re.S)
    found = [(name, driver) for name, source in sources for driver in drivers.findall(source)]
    assert re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage) == [("0", "0")] * len(found)
    assert any("= load(p." in driver and " store(p." in driver for _, driver in found)
    for at, (name, driver) in enumerate(found):
        floats = re.findall(r"(?:float|double|__half|__nv_bfloat16)\* (\w+);", driver)
        if any(re.search(rf"= load\(p\.{each} ", driver) for each in floats):
            assert re.search(r"LDG\.E\.128", code[at]), name
        if re.search(r"^ +store\(p\.(y|dx) ", driver, re.M):
            assert re.search(r"STG\.E\.128", code[at]), name
        if dtype != "float64":
            assert not re.search(r"\b(DFMA|DMUL|DADD|DSETP)|\.F64", code[at]), name
    wide = {name for at, (name, _) in enumerate(found) if "LDG.E.128" in code[at]}
    # An op that unpacks ints writes more than it reads.
    pairs = {
        name
        for at, (name, driver) in enumerate(found)
        if "store_pairs(" in driver and "STG.E.128" in code[at]
    }
    assert wide | pairs == set(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "arch"),
    [
        (0, "sm_90"),
        *(pytest.param(part, "sm_90", marks=pytest.mark.exhaustive) for part in range(1, 4)),
        *(pytest.param(part, "sm_80", marks=SWEPT) for part in range(4)),
    ],
)
def test_every_op_in_float32(part, arch, tmp_path):
    check(NAMES[part::4], "float32", arch, tmp_path)


def test_kernels_that_serve_lists_keep_their_arguments_in_registers(tmp_path, monkeypatch):
    plain = Code.sources

    def listed(code, variants, *others):
        return plain(code, [each._replace(listed=True) for each in variants], *others)

    monkeypatch.setattr(Code, "sources", listed)
    sources = [*kernels("adamw", "float32"), *kernels("rms_norm", "bfloat16")]
    usage, code = machine_code(sources, "sm_90", tmp_path)
    assert all("opgen::Listed<" in source for source in sources)
    assert set(re.findall(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage)) == {("0", "0")}
    assert re.search(r"STG?\.E\.128", code[0])


def test_the_headline_ops_in_bfloat16(tmp_path):
    check(HEADLINE, "bfloat16", "sm_90", tmp_path)


@pytest.mark.sweep
@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("part", range(4))
def test_every_op_in_half_types(part, dtype, tmp_path):
    check(NAMES[part::4], dtype, "sm_80", tmp_path)
