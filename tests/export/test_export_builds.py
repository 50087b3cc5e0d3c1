"""Exports as users build them: in other projects, for other processors, and for a GPU."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import other_machines
import pytest
import standin
from c_program import CPU, CUDA, Program, Request, Tensor, cmake, export, run

import opgen

pytestmark = [pytest.mark.exhaustive]

SNAKE = Path(__file__).with_name("snake.yaml")
DOCS = Path(__file__).parents[2] / "docs" / "export.md"
SAMPLE = [SNAKE, "softmax", "dropout"], ["x=T,48", "alpha=48"]


def test_each_x86_processor_gets_the_best_kernels_that_it_can_run(tmp_path):
    """A fused multiply-add rounds differently, which shows whose kernels have run."""
    dtypes = ["bfloat16", "float64"]
    program = Program(
        tmp_path, [SNAKE], ["x=T,48", "alpha=48"], more=["--dtype", ",".join(dtypes)]
    ).build()
    x = np.linspace(0.1, 9, 48 * 50).reshape(50, 48)
    request = Request("snake", [Tensor.of(x), Tensor.of(x[-1]), Tensor.like(x)], [1.0])
    bits = {}
    for name in "native", "sse2", "avx2":
        before = () if name == "native" else other_machines.on_x86_64(name)
        assert program.check_random_calls(dtypes, 8, large=1, before=before) > 16
        bits[name] = program.call([request], before=before)[0].memories[2]
    assert bits["sse2"] != bits["avx2"] == bits["native"]
    mixed = request._replace(
        arrays=[request.arrays[0], Tensor.of(x[0].astype("f4")), request.arrays[2]]
    )
    other = request._replace(arrays=[Tensor.of(x.astype("f4")), *request.arrays[1:]])
    assert [each.message for each in program.call([mixed, other])] == [
        "snake: `alpha` must have dtype float64 in this call, not float32",
        "snake: `x` must have dtype bfloat16 or float64, not float32",
    ]


def test_on_aarch64(tmp_path):
    program = Program(tmp_path, *SAMPLE, more=["--dtype", "float16"])
    compilers = (
        f"-DCMAKE_C_COMPILER={other_machines.aarch64_cc()}",
        f"-DCMAKE_CXX_COMPILER={other_machines.aarch64_cxx()}",
    )
    program.build("-DCMAKE_SYSTEM_NAME=Linux", *compilers)
    assert (
        program.check_random_calls(
            ["float16"], 10, 1, threads=2, before=other_machines.on_aarch64()
        )
        > 30
    )


def test_with_ziglang_as_the_only_compiler(tmp_path):
    program = Program(tmp_path, [SNAKE], ["x=T,48", "alpha=48"], more=["--dtype", "float64"])
    zig = other_machines.zig()
    program.build(
        f"-DCMAKE_C_COMPILER={zig};cc",
        f"-DCMAKE_CXX_COMPILER={zig};cc",
        "-DOPGEN_INSTRUCTION_SETS=avx2",
    )
    assert program.check_random_calls(["float64"], 10, 1, threads=2) > 10


def test_two_exports_link_into_one_cpp_program_whatever_its_flags(tmp_path):
    """One is installed and found, the other is a subdirectory, and both have an op named relu."""
    for name, dims in ("first", "N"), ("second", "2,N"):
        assert export("relu", "-o", tmp_path / "app" / name, "--shape", f"x={dims}").exit_code == 0
    shutil.move(tmp_path / "app" / "first", tmp_path / "a folder")
    cmake(
        tmp_path / "a folder", tmp_path / "build", f"-DCMAKE_INSTALL_PREFIX={tmp_path / 'prefix'}"
    )
    run("cmake", "--install", tmp_path / "build")
    needed = re.findall(
        r"NEEDED.*\[(.*)\]", run("readelf", "-d", tmp_path / "build" / "libfirst.so")
    )
    assert all(re.match(r"lib(c|m|dl|pthread)\.|ld-", each) for each in needed)
    for each in "a folder", "build":
        shutil.rmtree(tmp_path / each)
    (tmp_path / "app" / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(app CXX)
        add_compile_options(-Wall -Wextra -Werror -ffast-math)
        find_package(first REQUIRED)
        add_subdirectory(second)
        foreach(kind "" _static)
          add_executable(app${kind} app.cpp)
          target_link_libraries(app${kind} first::first${kind} second::second${kind})
        endforeach()
    """)
    (tmp_path / "app" / "app.cpp").write_text("""
        #include <cstdio>
        #include "first.h"
        #include "second.h"
        float x[] = {-1, 2, __builtin_nanf(""), 4}, y[4], z[4];
        int64_t flat[] = {4}, square[] = {2, 2};
        DLTensor tensor(float* data, int rank, int64_t* shape) {
          return {data, {kDLCPU, 0}, rank, {kDLFloat, 32, 1}, shape, nullptr, 0};
        }
        DLTensor a = tensor(x, 1, flat), b = tensor(y, 1, flat);
        int early = first_relu(&a, &b, nullptr);  // before main
        int main() {
          DLTensor c = tensor(x, 2, square), d = tensor(z, 2, square);
          if (early || second_relu(&c, &d, nullptr) || !second_relu(&a, &b, nullptr)) return 1;
          for (int at = 0; at < 4; at++) std::printf("%g %g ", y[at], z[at]);
          std::printf("[%s] [%s]", first_last_error(), second_last_error());
        }
    """)
    cmake(tmp_path / "app", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    for program in "app", "app_static":
        printed = run(tmp_path / "build" / program, env={}).replace("-nan", "nan")
        assert printed == "0 0 2 2 nan nan 4 4 [] [relu: `x` must have 2 axes, not 1]"


def test_the_example_of_the_manual(tmp_path):
    """With one row length and one instruction set, which saves most of the build."""
    blocks = dict(reversed(re.findall(r"```(\w+)\n(.*?)```", DOCS.read_text("utf-8"), re.DOTALL)))
    (tmp_path / "main.c").write_text(blocks["c"])
    (tmp_path / "CMakeLists.txt").write_text(blocks["cmake"])
    command = (
        blocks["sh"].splitlines()[0].replace("myops", str(tmp_path / "myops")).replace("D", "4")
    )
    assert export(*command.split()[2:]).exit_code == 0
    cmake(tmp_path, tmp_path / "build", "-DOPGEN_INSTRUCTION_SETS=baseline")
    assert run(tmp_path / "build" / "app") == blocks["text"]


@pytest.mark.skipif(bool(standin.missing()), reason=str(standin.missing()))
def test_a_cuda_library_needs_only_the_driver(tmp_path):
    """The stand-in refuses the image that comes first, as a GPU of another kind would."""
    shapes = ["x=T,32", "alpha=32"]
    more = ["--target", "cuda", "--arch", f"{standin.ARCH},sm_100"]
    program = Program(
        tmp_path, [SNAKE, "dropout"], shapes, more=more, env=standin.environment()
    ).build()
    images = {
        path.name.split(".", 1)[1] for path in (tmp_path / "myops/src/opgen_images").iterdir()
    }
    assert images == {"sm_100.cubin", f"{standin.ARCH}.cubin", "ptx"}
    driver = {"LD_LIBRARY_PATH": standin.environment()["LD_LIBRARY_PATH"]}
    assert program.check_random_calls(["float32"], 12, threads=2, env=driver) > 30

    x = np.linspace(0.1, 1, 96, dtype=np.float32).reshape(3, 32)
    shared = Tensor.of(np.concatenate([x, x[:1]]))
    shifted = [Tensor(shared.memory, x.shape, "float32", start) for start in (0, 128)]
    good = Request("snake", [shifted[0], Tensor.of(x[1]), shifted[1]], [1.0])
    requests = [good]
    for device in (CPU, 0), (CUDA, 1):
        alpha = Tensor(bytearray(128), (32,), "float32", device=device)
        requests.append(good._replace(arrays=[shifted[0], alpha, shifted[1]]))
    overlapping, on_the_host, elsewhere = program.call(requests, env=driver)
    found = np.frombuffer(overlapping.memories[2], np.float32)[32:].reshape(x.shape)
    np.testing.assert_allclose(found, x + np.sin(x[1] * x.astype(float)) ** 2 / x[1], 1e-5)
    assert "`alpha` must be on a CUDA device" in on_the_host.message
    assert "`alpha` is on device 1, but `x` is on device 0" in elsewhere.message


@pytest.mark.gpu
def test_a_cuda_library_on_a_gpu(tmp_path):
    try:
        opgen.ops.relu([1.0], backend="cuda")
    except opgen.BackendUnavailable as problem:
        pytest.skip(str(problem))
    ops, shapes = ["layer_norm", "dropout"], ["x=T,D", "weight=D", "bias=D"]
    program = Program(tmp_path, ops, shapes, more=["--target", "cuda"]).build()
    assert program.check_random_calls(["float32"], 60, large=10, threads=2, env=os.environ) > 150


def test_an_overload_is_found_by_all_the_inputs(tmp_path):
    """A float8 gives a float32 result, so the saved result alone does not tell those two apart."""
    opdef = tmp_path / "halved.yaml"
    opdef.write_text("inputs: [x]\noutputs: [y]\nsaves: [y, x]\nforward: y = x / 2")
    dtypes = ["float16", "float32", "float8_e4m3fn"]
    program = Program(tmp_path, [opdef], ["x=4"], more=["--dtype", ",".join(dtypes)])
    assert program.build("-DOPGEN_INSTRUCTION_SETS=baseline").check_random_calls(dtypes, 1) == 6


def test_a_plugin_with_the_static_library_can_be_closed(tmp_path):
    """The thread that has called it ends afterwards, and frees what the library kept for it."""
    assert export("relu", "-o", tmp_path / "myops", "--shape", "x=1").exit_code == 0
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.16)
        project(host C)
        add_subdirectory(myops)
        add_library(plugin MODULE plugin.c)
        target_link_libraries(plugin myops::myops_static)
        add_executable(host host.c)
        target_link_libraries(host pthread dl)
    """)
    (tmp_path / "plugin.c").write_text("""
        #include "myops.h"
        int work(void) {
          DLTensor x = {(float[]){-1}, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, (int64_t[]){1}};
          return myops_relu(&x, &x, 0);
        }
    """)
    (tmp_path / "host.c").write_text("""
        #include <dlfcn.h>
        #include <pthread.h>
        int status = 1;
        void* use(void* path) {
          void* plugin = dlopen(path, RTLD_NOW);
          status = ((int (*)(void))dlsym(plugin, "work"))() | dlclose(plugin);
          return 0;
        }
        int main(int count, char** arguments) {
          pthread_t thread;
          pthread_create(&thread, 0, use, arguments[1]);
          return pthread_join(thread, 0) | status;
        }
    """)
    cmake(tmp_path, tmp_path / "build", "-DOPGEN_INSTRUCTION_SETS=baseline")
    run(tmp_path / "build" / "host", tmp_path / "build" / "libplugin.so")
