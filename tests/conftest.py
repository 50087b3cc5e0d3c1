"""Shared fixtures, and CI's rules: which cases it samples, and that only GPU tests may skip."""

import functools
import importlib
import os
import uuid
import zlib

import pytest

import opgen
from opgen.codegen import build as builder
from opgen.runtime import backends
from opgen.runtime.backends import probe
from opgen.runtime.native import loader


@functools.cache
def why_unavailable(backend):
    """None for a back end that works here."""
    try:
        if backend.startswith("cuda"):
            probe(backend)
        else:
            opgen.ops.relu([1.0], backend=backend)
    except opgen.BackendUnavailable as problem:
        return str(problem)
    return None


def named_backends():
    names = [name.strip() for name in os.environ.get("OPGEN_TEST_BACKENDS", "").split(",")]
    return list(filter(None, names))


def pytest_configure():
    for name in named_backends():
        if name not in backends.NAMES:
            choices = ", ".join(backends.NAMES)
            raise pytest.UsageError(f"OPGEN_TEST_BACKENDS: {name!r} is not one of {choices}")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    for marker in metafunc.definition.iter_markers("parametrize"):
        names = marker.args[0]
        if "backend" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return  # the test chooses its own
    names = named_backends() or [name for name in backends.NAMES if not why_unavailable(name)]
    params = [pytest.param(name, marks=[pytest.mark.gpu] * (name == "cuda")) for name in names]
    metafunc.parametrize("backend", params, indirect=True)


def outside_sample(item):
    """It depends on the case's name alone, so a new test moves no other case in or out."""
    swept = item.get_closest_marker("sweep") and item.get_closest_marker("exhaustive")
    return bool(swept) and zlib.crc32(item.name.encode()) % 3 != 0


def pytest_collection_modifyitems(config, items):
    if os.environ.get("OPGEN_TEST_SAMPLE") == "1":
        config.hook.pytest_deselected(items=list(filter(outside_sample, items)))
        items[:] = [item for item in items if not outside_sample(item)]


@pytest.fixture(scope="session", autouse=True)
def executor():
    """Even with an empty cache, the first test's first call leaves a route."""
    loader.available()


@pytest.fixture
def backend(request):
    """Each back end that works here, or each that OPGEN_TEST_BACKENDS names."""
    if reason := why_unavailable(request.param):
        pytest.fail(f"OPGEN_TEST_BACKENDS names {request.param}, which does not work: {reason}")
    return request.param


def forbid_skip(report, node):
    forbidden = os.environ.get("OPGEN_TEST_NO_SKIPS") == "1" and not node.get_closest_marker("gpu")
    if forbidden and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"OPGEN_TEST_NO_SKIPS=1 forbids this skip: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return forbid_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """A module-level `importorskip` skips at collection."""
    return forbid_skip((yield), collector)


@pytest.fixture
def build_package(tmp_path, monkeypatch):
    """Builds opdefs, given by their files' stems, and imports the package from `tmp_path`."""
    name = f"built_{uuid.uuid4().hex}"
    monkeypatch.syspath_prepend(tmp_path)

    def build(opdefs):
        (tmp_path / "opdefs").mkdir()
        for stem, text in opdefs.items():
            (tmp_path / "opdefs" / f"{stem}.yaml").write_text(text, "utf-8")
        builder.apply(builder.plan_build(tmp_path / "opdefs", tmp_path / name))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    return build
