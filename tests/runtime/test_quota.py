"""The default number of threads under a container's CPU quota, on a pretend file system."""

import os
import runpy

import pytest

from opgen.plan import machines
from opgen.runtime.native import quota, threads


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Returns a function that puts this process, on a host of 64 CPUs, in a control group."""
    for variable in ("OPGEN_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(threads, "_count", None)
    monkeypatch.setattr(quota, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)

    def enter(version, group, quotas, root="/"):
        groups = f"0::{group}" if version == 2 else f"4:cpu,cpuacct:{group}\n3:cpuset:/x\n0::/"
        (tmp_path / "cgroup").write_text(groups + "\n")
        kind = "cgroup2 none rw" if version == 2 else "cgroup none rw,cpu,cpuacct"
        (tmp_path / "mountinfo").write_text(
            "1 0 8:1 / / rw - ext4 /dev/root rw\n"
            f"2 1 0:2 / {tmp_path}/cpuset rw - cgroup none rw,cpuset\n"
            f"3 1 0:3 {root} {tmp_path}/the\\040groups rw shared:4 - {kind}\n"
        )
        for name, cpus in quotas.items():
            folder = tmp_path / "the groups" / name
            folder.mkdir(parents=True, exist_ok=True)
            time = cpus and round(cpus * 50_000)
            if version == 2:
                (folder / "cpu.max").write_text(f"{time or 'max'} 50000\n")
            else:
                (folder / "cpu.cfs_quota_us").write_text(f"{time or -1}\n")
                (folder / "cpu.cfs_period_us").write_text("50000\n")

    return enter


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("group", "quotas", "root", "expected"),
    [
        ("/", {".": 2}, "/", 2),
        ("/", {".": None}, "/", 64),
        ("/", {".": 0.1}, "/", 1),
        ("/", {".": 2.5}, "/", 3),
        ("/", {".": 100}, "/", 64),
        ("/pod/a:b/c", {"pod": 3, "pod/a:b": 8, "pod/a:b/c": None, "other": 1}, "/", 3),
        ("/pod/job", {"pod": 8, "pod/job": 2}, "/", 2),
        ("/docker/id", {".": 2}, "/docker/id", 2),
        ("/docker/id/job", {".": 4, "job": 2}, "/docker/id", 2),
        ("/elsewhere", {".": 2}, "/docker/id", 64),
        ("/../elsewhere", {".": 2}, "/", 64),
    ],
)
def test_the_least_quota_limits_the_threads(container, version, group, quotas, root, expected):
    container(version, group, quotas, root)
    assert threads.get_num_threads() == expected


def test_missing_or_strange_files_limit_nothing(container, tmp_path):
    assert threads.get_num_threads() == 64
    container(2, "/", {".": 2})
    for name in ("the groups/cpu.max", "cgroup"):
        (tmp_path / name).write_bytes(b"\xff strange")
        assert threads.get_num_threads() == 64


def test_a_quota_changes_neither_a_setting_nor_the_order_of_additions(container, monkeypatch):
    container(2, "/", {".": 2})
    assert runpy.run_path(machines.__file__)["CpuModel"].TASKS == 64
    monkeypatch.setenv("OPGEN_NUM_THREADS", "8")
    assert threads.get_num_threads() == 8
