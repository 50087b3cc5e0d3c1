"""A pytest plugin that reports each test as an item of `benchmarks.gpu_items`, as it ends.

A worker that a CUDA fault has spoilt exits, and pytest-xdist starts another for the other tests.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import Any

import pytest

from benchmarks import gpu_items

_LONGEST = 12_000  # characters of a traceback


class _Recorder:
    """In the process that hears of every test."""

    planned = False

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self.planned:
            gpu_items.record("planned", names=list(ids))
        self.planned = True

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        gpu_items.record("began", name=nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._end(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._end(report)

    def _end(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        text = ""
        if report.failed:
            text = "\n".join([report.longreprtext, report.capstderr]).strip()
            if len(text) > _LONGEST:
                text = f"{text[: _LONGEST // 2]}\n[...]\n{text[-_LONGEST // 2 :]}"
        elif report.skipped:
            reason = report.longrepr
            text = reason[2].removeprefix("Skipped: ") if isinstance(reason, tuple) else "xfail"
        gpu_items.record("ended", name=report.nodeid, outcome=report.outcome, text=text)


class _Guard:
    """In each process that runs tests."""

    def __init__(self) -> None:
        self.errors = os.dup(2)  # which pytest captures while a test runs
        self.spoilt: str | None = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        share = gpu_items.Share.given()
        items[:] = [item for item in items if share.has(item.nodeid)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, Any, Any]:
        with gpu_items.watchdog(self.errors):
            result = yield
        if self.spoilt:
            os._exit(1)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        try:
            yield
        finally:
            self.spoilt = gpu_items.fault()
        if self.spoilt:
            pytest.fail(self.spoilt, pytrace=False)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Guard() if hasattr(config, "workerinput") else _Recorder())
