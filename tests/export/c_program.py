"""Exports ops, builds them into driver.c with CMake, and makes calls in a clean environment."""

import dataclasses
import itertools
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from click.testing import CliRunner
from export_calls import SEED, assert_agree, draw_call, draw_numbers, draw_sizes

from opgen.cli import main
from opgen.language import folder
from opgen.tools.export import flags
from opgen.tools.export.entry import entries

HERE = Path(__file__).parent
CPU, CUDA = 1, 2
# As DLPack numbers them.
CODES = {"int8": 0, "int32": 0, "int64": 0, "uint8": 1, "float16": 2, "float32": 2, "float64": 2}
CODES |= {"bfloat16": 4, "bool": 6, "float8_e4m3fn": 10}

_AXES, _ARRAYS, _MESSAGE = 8, 16, 512
_WORDS = 11 + 2 * _AXES
_PROJECT = """\
cmake_minimum_required(VERSION 3.16)
project(driver C)
add_subdirectory({name})
add_executable(driver driver.c)
target_link_libraries(driver {name}::{name}_static pthread)
"""


def export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


def run(*command, **options):
    done = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, timeout=900, **options
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def cmake(source, build, *options):
    program = shutil.which("cmake") or pytest.skip("needs cmake")
    run(program, "-S", source, "-B", build, *options)
    run(program, "--build", build)


@dataclasses.dataclass
class Tensor:
    """A DLTensor. Several may share one `memory`, which is an array's, or None for NULL."""

    memory: Any
    shape: Any
    dtype: str
    byte_offset: int = 0
    strides: Any = None
    device: Any = None
    lanes: int = 1
    ndim: Any = None

    @staticmethod
    def of(array, offset=0):
        """`offset` elements come before it. Those of an output have all their bits set."""
        memory = b"\xff" * (offset * array.itemsize) + array.tobytes()
        return Tensor(bytearray(memory), array.shape, array.dtype.name, offset * array.itemsize)

    @staticmethod
    def like(array, offset=0):
        found = Tensor.of(array, offset)
        found.memory[:] = b"\xff" * len(found.memory)
        return found


class Request(NamedTuple):
    function: str
    arrays: list  # of Tensor or None
    numbers: Any = ()
    only_shapes: bool = False
    threads: int = 0


class Outcome(NamedTuple):
    status: int
    message: str
    memories: list  # of each array
    types: list  # of each array: its shape, code, bits and kind of device


def _padded(values, count):
    return [*values, *[0] * (count - len(values))]


class Program:
    """`shapes` and `attrs` are the values of those flags."""

    def __init__(self, place, ops, shapes, attrs=(), more=(), name="myops", env=None):
        self.place, self.name, self.device = place, name, CUDA if "cuda" in more else CPU
        orders = flags.orders([*map(folder.find, map(str, ops))], shapes, attrs)
        self.entries = {each.name: each for order in orders for each in entries(order)}
        given = [
            word
            for flag, values in (("--shape", shapes), ("--attr", attrs))
            for v in values
            for word in (flag, v)
        ]
        run(
            sys.executable,
            "-m",
            "opgen",
            "export",
            *ops,
            "-o",
            place / name,
            *given,
            *more,
            env=env,
        )
        (place / "calls.h").write_text(self._calls())
        (place / "CMakeLists.txt").write_text(_PROJECT.format(name=name))
        shutil.copy(HERE / "driver.c", place)

    def _calls(self):
        """The order of the arguments is spelt out here, from the opdef alone."""
        lines = [
            f'#include "{self.name}.h"',
            "typedef union { double real; int64_t whole; } Number;",
        ]
        lines += ["#define ON_CUDA"] * (self.device == CUDA)
        lines += [
            f"#define {each.upper()} {self.name}_{each}"
            for each in ("last_error", "set_num_threads")
        ]
        lines += [
            "static int call_function(int which, int shapes, DLTensor** a, Number* n,",
            "                         uint64_t seed, void* stream) {",
        ]
        for which, (name, entry) in enumerate(self.entries.items()):
            definition = entry.order.operation.definition
            wanted = [
                e for e in definition.inputs if e.differentiable and e.name in entry.order.shapes
            ]
            count = len(entry.inputs) + len(wanted if entry.gradient else definition.outputs)
            given = [f"a[{at}]" for at in range(count)]
            given += [
                f"n[{at}].{'real' if e.type == 'float' else 'whole'}"
                for at, e in enumerate(entry.numbers)
            ]
            given += ["seed"] * bool(entry.order.operation.draws) + ["stream"]
            symbol = f"{self.name}_{name}"
            call = f"(shapes ? {symbol}_shapes : {symbol})({', '.join(given)})"
            lines.append(f"  if (which == {which}) return {call};")
        return "\n".join([*lines, "  return -1;", "}", ""])

    def build(self, *options, folder="build"):
        cmake(self.place, self.place / folder, *options)
        return self

    def _encoded(self, request):
        memories = list(
            {id(e.memory): e.memory for e in request.arrays if e and e.memory is not None}.values()
        )
        head = [
            [*self.entries].index(request.function),
            request.only_shapes,
            SEED - 2**64,
            request.threads,
        ]
        data = struct.pack("6q", *head, len(request.arrays), len(memories))
        for number in _padded(request.numbers, _ARRAYS):
            data += struct.pack("d" if isinstance(number, float) else "q", number)
        words, buffers = [], []
        for each in request.arrays:
            buffers.append(
                next((at for at, m in enumerate(memories) if each and m is each.memory), -1)
            )
            if each is None:
                words += _padded([1, -1], _WORDS)
                continue
            bits = (
                8
                * np.dtype(
                    "u1" if "float8" in each.dtype else each.dtype.replace("bf", "f")
                ).itemsize
            )
            words += [0, buffers[-1], each.byte_offset, *(each.device or (self.device, 0))]
            words += [
                CODES[each.dtype],
                bits,
                each.lanes,
                len(each.shape) if each.ndim is None else each.ndim,
            ]
            words += [each.shape is not None, each.strides is not None]
            words += _padded(each.shape or (), _AXES) + _padded(each.strides or (), _AXES)
        words = _padded(words, _WORDS * _ARRAYS) + _padded([*map(len, memories)], _ARRAYS)
        data += np.array(words, np.int64).tobytes()
        starts = []
        for memory in memories:
            starts.append(slice(len(data), len(data) + len(memory)))
            data += bytes(memory) + bytes(-len(memory) % 8)
        return data, [starts[at] if at >= 0 else slice(0) for at in buffers]

    def call(self, requests, threads=1, before=(), env=None, folder="build"):
        """`before` goes in front of the command. Nothing but `env` is in its environment."""
        encoded = [*map(self._encoded, requests)]
        files = [self.place / name for name in ("requests", "outcomes")]
        files[0].write_bytes(b"".join(data for data, _ in encoded))
        run(*before, self.place / folder / "driver", *files, threads, env=env or {})
        outcomes, rest = [], memoryview(files[1].read_bytes())
        for data, places in encoded:
            own, status, rest = rest[: len(data)], rest[len(data) :][:8], rest[len(data) + 8 :]
            message, rest = bytes(rest[:_MESSAGE]).rstrip(b"\0").decode(), rest[_MESSAGE:]
            rows = np.frombuffer(own, np.int64, _WORDS * len(places), 8 * (6 + _ARRAYS)).reshape(
                -1, _WORDS
            )
            types = [(tuple(row[11:][: row[8]]), row[5], row[6], row[3]) for row in rows.tolist()]
            outcomes.append(
                Outcome(
                    *struct.unpack("q", status), message, [bytes(own[at]) for at in places], types
                )
            )
        return outcomes

    def check_random_calls(self, dtypes, count, large=0, seed=0, **options):
        """Of every function, against the NumPy back end. Returns how many were not refused."""
        rng, drawn, requests = np.random.default_rng(seed), [], []
        for (name, entry), dtype, at in itertools.product(
            self.entries.items(), dtypes, range(count)
        ):
            sizes = draw_sizes(entry, rng, large=at < large)
            call = draw_call(entry, dtype, sizes, draw_numbers(entry, rng), rng)
            if call.inputs:
                offset, refused = int(rng.random() < 0.3), isinstance(call.expected, Exception)
                inputs = [Tensor.of(each, offset) for each in call.inputs]
                blank = [Tensor(None, [-7] * _AXES, "int32", device=(99, 0)) for _ in range(8)]
                outputs = [] if refused else [Tensor.like(each, offset) for each in call.expected]
                drawn.append((name, call, offset))
                requests.append(Request(name, [*inputs, *blank], call.numbers, only_shapes=True))
                requests.append(
                    Request(name, [*inputs, *(outputs or blank)], call.numbers, refused)
                )
        outcomes = self.call(requests, **options)
        for (name, call, offset), shapes, outcome in zip(drawn, outcomes[::2], outcomes[1::2]):
            context, first = (name, call.sizes, call.numbers, outcome.message), len(call.inputs)
            if isinstance(call.expected, Exception):
                assert shapes.status and outcome.status, context
                continue
            assert (shapes.status, outcome.status) == (0, 0), context
            types = [
                (e.shape, CODES[e.dtype.name], 8 * e.itemsize, self.device) for e in call.expected
            ]
            assert shapes.types[first:][: len(types)] == types, context
            found = [
                np.frombuffer(memory, each.dtype)[offset:].reshape(each.shape)
                for memory, each in zip(outcome.memories, [*call.inputs, *call.expected])
            ]
            assert [e.tobytes() for e in found[:first]] == [e.tobytes() for e in call.inputs], (
                context
            )
            assert_agree(found[first:], call.expected, context)
        return sum(not isinstance(call.expected, Exception) for _, call, _ in drawn)
