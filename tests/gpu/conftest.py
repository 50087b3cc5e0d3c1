"""Tests of the public interface on a GPU. Those that can, run on the stand-in driver too."""

import functools
import os

import pytest
from gpu_libraries import LIBRARIES

import opgen


@functools.cache
def why_no_gpu():
    try:
        opgen.ops.elu([1.0], backend="cuda")
    except opgen.BackendUnavailable as problem:
        return str(problem)
    return None


@pytest.fixture(autouse=True)
def gpu():
    if reason := why_no_gpu():
        wanted = "cuda" in os.environ.get("OPGEN_TEST_BACKENDS", "").split(",")
        (pytest.fail if wanted else pytest.skip)(f"needs a GPU: {reason}")


@pytest.fixture
def open_library(gpu):
    opened = []

    def open_(name):
        opened.append(LIBRARIES[name]())
        return opened[-1]

    yield open_
    for each in opened:
        each.close()


@pytest.fixture(params=list(LIBRARIES))
def library(request, open_library):
    return open_library(request.param)
