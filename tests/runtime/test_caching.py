"""Lazily computed attributes, under threads and forks."""

import multiprocessing
import threading

import pytest

from opgen.caching import cached_property


class Slow:
    def __init__(self, release):
        self.entered, self.release = threading.Event(), release

    @cached_property
    def value(self):
        self.entered.set()
        self.release.wait()
        return object()


def read_one():
    release = threading.Event()
    release.set()
    slow = Slow(release)
    assert slow.value is slow.value


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_while_a_value_is_computed_can_compute_its_own():
    slow = Slow(threading.Event())
    thread = threading.Thread(target=lambda: slow.value)
    thread.start()
    slow.entered.wait()
    child = multiprocessing.get_context("fork").Process(target=read_one, daemon=True)
    child.start()
    slow.release.set()
    thread.join()
    child.join(60)
    assert child.exitcode == 0
