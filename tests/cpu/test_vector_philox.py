"""philox.h against a plain Python Philox, itself held to Random123's known answers."""

import numpy as np
import pytest
from vector_harness import COMPILE_ONLY, REALS, RUNNABLE, compile_library, library

SOURCE = """
EXPORT slack(i64* out) { *out = UNIFORM_SLACK; }
EXPORT one(Scalar* out, u64 seed, u64 k, i64 i) { fill_uniform(out, seed, k, i, 1, 1); }
EXPORT fill(Scalar* out, u64 seed, u64 k, i64 first, i64 stride, i64 count) {
  fill_uniform(out, seed, k, first, stride, count);
}
EXPORT planes(Scalar* out, i64 apart, u64 seed, u64 k, i64 first, i64 stride, i64 count) {
  fill_uniform_planes(out, apart, seed, k, first, stride, count);
}
"""
SEED, K = 0xFEDCBA9876543210, 0x80000003
CARRY = 4 * 2**32  # The first draw whose counter needs a second word.


def philox(counter, key):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        high0, low0 = divmod(c0 * 0xD2511F53, 2**32)
        high2, low2 = divmod(c2 * 0xCD9E8D57, 2**32)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def draws(first, stride, count):
    def draw(i):
        words = philox((i // 4 % 2**32, i // 4 >> 32, K, 0), (SEED % 2**32, SEED >> 32))
        return (words[i % 4] >> 8) / 2**24

    return [draw(first + j * stride) for j in range(count)]


@pytest.fixture(params=RUNNABLE)
def target(request):
    return request.param


@pytest.fixture(params=REALS)
def lib(request, target):
    return library(SOURCE, target, request.param)


@pytest.fixture
def slack(lib):
    out = np.zeros(1, np.int64)
    lib.call("slack", out)
    return int(out[0])


ZERO_ANSWER = (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ((0,) * 4, (0,) * 2, ZERO_ANSWER),
        ((2**32 - 1,) * 4, (2**32 - 1,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_reference_gives_the_known_answers(counter, key, answer):
    assert philox(counter, key) == answer


def test_stream_starts_with_the_known_answer(lib, slack):
    out = np.zeros(4 + slack, lib.real)
    lib.call("fill", out, 0, 0, 0, 1, 4)
    assert list(out[:4] * 2**24) == [word >> 8 for word in ZERO_ANSWER]


def test_single_draws(lib):
    out = np.zeros(1024, lib.real)  # a fill may write past its count
    for i in [*range(8), CARRY - 1, CARRY, 2**63 - 1]:
        lib.call("one", out, SEED, K, i)
        assert list(out[:1]) == draws(i, 1, 1)


@pytest.mark.parametrize("stride", [1, 0, 2, 7, -3, 2**33 + 1])
def test_fill(lib, slack, stride):
    for first in [1000, 1001, 1002, 1003, CARRY - 21, 2**62 + 2]:
        expected = draws(first, stride, 150)
        for count in [0, 1, 2, 3, 4, 33, 64, 65, 150]:
            out = np.full(1 + count + slack + 8, -1, lib.real)
            lib.call("fill", out[1:], SEED, K, first, stride, count)
            assert list(out[1 : 1 + count]) == expected[:count]
            assert out[0] == -1 and (out[-8:] == -1).all()


@pytest.mark.parametrize("stride", [4, 0, 100, -8, 2**34])
def test_planes(lib, slack, stride):
    for first, count in [(400, 1), (400, 37), (CARRY - 20, 32)]:
        out = np.full((4, count + slack + 8), -1, lib.real)
        lib.call("planes", out, out.shape[1], SEED, K, first, stride, count)
        assert out[:, :count].tolist() == [draws(first + w, stride, count) for w in range(4)]
        assert (out[:, -8:] == -1).all()


@pytest.mark.parametrize("bits", REALS)
@pytest.mark.parametrize("other", COMPILE_ONLY)
def test_compiles_for_other_processors(other, bits, tmp_path):
    compile_library(SOURCE, other, bits, tmp_path / "philox.so")
