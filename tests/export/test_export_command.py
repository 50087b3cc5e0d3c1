"""`opgen export` itself: its flags, what it writes, and what it leaves alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from c_program import export, run

from opgen.runtime.compiler import find_compiler
from opgen.tools.export import library

SNAKE = Path(__file__).with_name("snake.yaml")
RELU = ["relu", "--shape", "x=N"]


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder="myops"):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def opdef(name, forward, inputs="[x]", attrs="{}", more=""):
    text = (
        f"name: {name}\ninputs: {inputs}\noutputs: [y]\nattrs: {attrs}\nforward: {forward}\n{more}"
    )
    Path(f"{name}.yaml").write_text(text, "utf-8")
    return f"{name}.yaml"


def compiles(text, language="c", *options):
    command = [
        *find_compiler().command,
        "-x",
        language,
        "-fsyntax-only",
        "-Wall",
        "-Werror",
        *options,
    ]
    run(*command, "-Imyops", "-", input=text)


def test_the_header_has_the_arguments_in_their_order():
    shapes = ["--shape", "x=B,T,8", "--shape", "rms_norm.weight=8", "--shape", "logits=4,8"]
    result = export("rms_norm", "dropout", "topk_softmax", "-o", "myops", *shapes, "--attr", "k=2")
    assert result.exit_code == 0 and "planning dropout_grad in float32" in result.stderr
    compiles("""
        #include "myops.h"
        typedef const DLTensor* In;
        typedef DLTensor* Out;
        int (*norm[])(In, In, Out, double, void*) = {myops_rms_norm, myops_rms_norm_shapes};
        int (*gradient)(In, In, In, Out, Out, double, void*) = myops_rms_norm_grad;
        int (*dropout)(In, Out, Out, double, uint64_t, void*) = myops_dropout;
        int (*top)(In, Out, Out, int64_t, void*) = myops_topk_softmax;
        const char* (*error)(void) = myops_last_error;
        void (*threads)(int) = myops_set_num_threads;
    """)
    lines = [" ".join(line.split()) for line in Path("myops/myops.h").read_text().splitlines()]
    for line in "dweight out (8) float32", "mask out (B, T, 8) bool", "experts out (4, 2) int64":
        assert f"// {line}" in lines


def test_an_optional_input_without_a_shape_is_absent():
    affine = opdef(
        "affine",
        "y = x * a if b is None else x + b",
        "{x: {}, a: {default: 2}, b: {default: null}}",
    )
    assert export(affine, "-o", "myops", "--shape", "x=3").exit_code == 0
    compiles("""
        #include "myops.h"
        int (*forward)(const DLTensor*, DLTensor*, void*) = myops_affine;
        int (*gradient)(const DLTensor*, const DLTensor*, DLTensor*, void*) = myops_affine_grad;
    """)


def test_users_text_stays_text():
    doc = r'"*/ #error \\\n??/\n\" ${CMAKE_COMMAND} ]] \0 %s %n \u00e9\r#error"'
    more = f"doc: {doc}\nrequire:\n  - |\n    int > 0, '%s %n ??/ \\\\ \" */ \\x01'\n"
    attrs = "{int: {type: int}, errno: {type: float}}"
    odd = opdef("größe", "y = stream * α * int * errno", "[stream, α]", attrs, more)
    result = export(odd, "-o", "myops", "--shape", "stream=n,λ", "--shape", "α=")
    assert result.exit_code == 0, result.output
    for language, standard in ("c", "c99"), ("c++", "c++11"):
        compiles(
            '#include <errno.h>\n#include "myops.h"', language, f"-std={standard}", "-pedantic"
        )
    compiles('#include "src/library.c"', "c", "-trigraphs")
    assert "CMAKE_COMMAND" in Path("myops/myops.h").read_text("utf-8")
    assert "CMAKE_COMMAND" not in Path("myops/CMakeLists.txt").read_text("utf-8")


@pytest.mark.slow
def test_the_same_command_gives_the_same_bytes_anywhere():
    for seed, place, dtypes in ("1", "a", "float32,bfloat16"), ("2", "b/c", "bfloat16, float32"):
        flags = [
            "-o",
            f"{place}/myops",
            "--shape",
            "x=T,D",
            "--shape",
            "alpha=D",
            "--dtype",
            dtypes,
        ]
        env = {**os.environ, "PYTHONHASHSEED": seed, "OPGEN_CPU": "native" * (seed == "1")}
        subprocess.run(
            [sys.executable, "-m", "opgen", "export", SNAKE, *flags], env=env, check=True
        )
    assert contents("a/myops") == contents("b/c/myops")
    assert not any(bytes(SNAKE.parent) in data for data in contents("a/myops").values())


def test_a_second_export_replaces_the_first_and_leaves_other_files():
    export("relu", "tanh", "-o", "myops", "--shape", "x=N")
    Path("myops/src/cpu/notes.cpp").write_text("mine")
    Path("myops/src/plans/tanh_grad.c").write_text("mine now")
    assert export(*RELU, "-o", "myops").exit_code == export(*RELU, "-o", "new/myops").exit_code == 0
    mine = {"src/cpu/notes.cpp": b"mine", "src/plans/tanh_grad.c": b"mine now"}
    assert contents() == contents("new/myops") | mine
    assert "up to date" in export(*RELU, "-o", "myops").output


@pytest.mark.parametrize("name", ["CMakeLists.txt", "myops.h", "src", "opgen-export.txt"])
def test_it_overwrites_no_file_of_the_users(name):
    Path("myops").mkdir()
    Path("myops", name).write_text("mine")
    result = export(*RELU, "-o", "myops")
    assert result.exit_code == 1 and f"{name} is in the way" in result.output
    assert contents() == {name: b"mine"}


def test_it_overwrites_no_edit_of_the_users():
    export(*RELU, "-o", "myops")
    with Path("myops/CMakeLists.txt").open("a") as file:
        file.write("# mine\n")
    before, result = contents(), export("tanh", "--shape", "x=N", "-o", "myops")
    assert "CMakeLists.txt is in the way, and it was changed" in result.output
    assert contents() == before


def test_a_failure_among_the_writes_changes_nothing(monkeypatch):
    export(*RELU, "-o", "myops")
    before, moves, replace = contents(), [], Path.replace

    def failing(source, target):
        moves.append(target)
        if len(moves) == 4:
            raise OSError(28, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    result = export("tanh", "--shape", "x=N", "-o", "myops")
    assert result.exit_code == 1 and "No space left" in result.output and contents() == before
    moves.clear()
    assert export(*RELU, "-o", "new/myops").exit_code == 1 and os.listdir() == ["myops"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("relu", "relu needs the shape of `x`"),
        ("relu --shape x", "write a name and a value"),
        ("rms_norm --shape x=D --shape wieght=D", "no input `wieght`; did you mean `weight`?"),
        ("relu --shape gelu.x=N", "`gelu` is not being exported"),
        ("relu --shape x=B*T", "`B*T` is neither a size nor a name"),
        ("relu --shape x=-1", "`-1` is neither a size nor a name"),
        ("relu --shape x=B,,T", "is neither a size nor a name"),
        ("relu --shape x=2 --shape x=3", "gives `x` twice"),
        ("relu --shape x=" + ",".join("abcdefghijklm"), "give numbers for some in --shape"),
        ("relu --shape x=N --dtype int8", "`int8`, which is no float type"),
        ("gelu --shape x=N --attr approximate=fast", "must be one of 'none', 'tanh'"),
        ("dropout --shape x=N --attr training=maybe", "must be True or False"),
        ("dropout --shape x=N --attr keep_prob=1", "only its other spelling, `p`"),
        (
            "dropout --shape x=N --attr p=2",
            "no call fits these flags: dropout requires 0 <= p <= 1",
        ),
        ("softmax --shape x=N --attr axis=3", "axis 3 is out of range for shape (N,)"),
        (
            "rms_norm --shape x=B,4 --shape weight=5",
            "shape (5,) does not lie along axis -1 of (B, 4)",
        ),
        ("relu --shape x=N --arch sm_90", "--arch is for --target cuda"),
        ("relu --shape x=N --target cuda --arch 90", "write architectures as in"),
        ("relu --shape x=N -o my-ops", "'my-ops' is no name in C"),
        ("rope --shape x=T,5 --shape cos=T,2 --shape sin=T,2", "no call fits these flags"),
        ("relu --shape x=N -o math", "has taken the name `math`"),
        ("rleu --shape x=N", "did you mean `relu`?"),
    ],
)
def test_bad_flags_get_a_message_and_nothing_is_written(arguments, message):
    result = export("-o", "myops", *arguments.split())
    assert result.exit_code and message in result.output
    assert not os.listdir()


@pytest.mark.parametrize(
    ("forward", "attrs", "message"),
    [
        ("y = sum(x) if a > 0 else x", "{a: {type: float}}", "Settle that with --attr a=VALUE"),
        ("y = x * [1.5, 4, 9][k]", "{k: {type: int}}", "Give --attr k=VALUE"),
        (
            "y = " + " + ".join(f"(sin(x * {n}) if a{n} > 0 else x)" for n in range(2, 14)),
            "{" + ", ".join(f"a{n}: {{type: float}}" for n in range(2, 14)) + "}",
            "too many variants. Narrow it with --attr a",
        ),
    ],
    ids=["rank", "table", "branches"],
)
def test_what_cannot_be_left_to_run_time_names_the_flag(forward, attrs, message):
    result = export(opdef("odd", forward, attrs=attrs), "-o", "myops", "--shape", "x=8")
    assert result.exit_code == 1 and message in result.output and not Path("myops").exists()


def test_too_many_kernels_are_refused_before_the_other_types_are_planned(monkeypatch):
    monkeypatch.setattr(library, "MOST_KERNELS", 3)
    result = export(*RELU, "-o", "myops", "--dtype", "float16,float32")
    assert "fewer types in --dtype" in result.output and "in float32" not in result.output


def test_names_that_would_clash_are_refused():
    result = export("relu", opdef("relu_shapes", "y = x"), "-o", "myops", "--shape", "x=N")
    assert "two functions would be named `relu_shapes`" in result.output
    result = export(opdef("job", "y = x"), "-o", "run", "--shape", "x=N")
    assert "the library itself uses the name `run_job`" in result.output
