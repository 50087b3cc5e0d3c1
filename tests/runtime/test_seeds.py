"""The process-wide sequence of seeds."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from opgen.runtime.seeds import manual_seed, next_seed

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

# The published outputs of SplitMix64 from state 1234567.
PUBLISHED = [
    6457827717110365317,
    3203168211198807973,
    9817491932198370423,
    4593380528125082431,
    16408922859458223821,
]


def draw(count=5):
    return [next_seed() for _ in range(count)]


def in_child(function):
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, " ".join(map(str, function())).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        numbers = list(map(int, pipe.read().split()))
    os.waitpid(child, 0)
    return numbers


@pytest.mark.parametrize("kind", [int, np.uint64])
def test_the_sequence_is_splitmix64(kind):
    manual_seed(kind(1234567))
    assert draw() == PUBLISHED


def test_the_state_wraps():
    manual_seed((1234567 - 0x9E3779B97F4A7C15) % 2**64)
    assert draw(6)[1:] == PUBLISHED


@pytest.mark.parametrize(
    ("seed", "error"),
    [(-1, ValueError), (2**64, ValueError), (1.0, TypeError), (True, TypeError), (None, TypeError)],
)
def test_a_bad_seed_is_refused(seed, error):
    with pytest.raises(error, match="seed must be"):
        manual_seed(seed)


def test_threads_share_one_sequence():
    manual_seed(2**64 - 1)
    with ThreadPoolExecutor(4) as executor:
        drawn = [seed for part in executor.map(draw, [20000] * 4) for seed in part]
    manual_seed(2**64 - 1)
    assert sorted(drawn) == sorted(draw(80000))


def test_unseeded_processes_differ():
    command = [sys.executable, "-c", "from opgen.runtime import seeds; print(seeds.next_seed())"]
    first, second = (subprocess.check_output(command, cwd=Path(__file__).parents[2]) for _ in "12")
    assert first != second


def test_forks_differ_reproducibly_and_leave_the_parent_alone():
    def family():
        manual_seed(1234567)
        return in_child(draw) + in_child(draw) + in_child(lambda: in_child(draw) + draw()) + draw()

    seeds = family()
    assert len(set(seeds)) == 25
    assert seeds[-5:] == PUBLISHED
    assert family() == seeds
