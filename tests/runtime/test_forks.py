"""A child that is forked while another thread is in its first call must run."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRELUDE = """
import os, signal, sys, threading, time
import opgen
reached, forked = threading.Event(), threading.Event()

def fork_during(stalling, in_child):
    thread = threading.Thread(target=stalling)
    thread.start()
    assert reached.wait(60)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        forked.set()
        in_child()
        os._exit(0)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script, **settings):
    command = [sys.executable, "-c", PRELUDE + script]
    subprocess.run(command, cwd=ROOT, env=os.environ | settings, check=True, timeout=90)


def test_a_fork_lets_an_import_for_opgen_finish():
    run("""
from opgen import ops
runs = []
os.register_at_fork(before=forked.set)

def stall(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("render.py"):
        runs.append(1), reached.set(), forked.wait(), time.sleep(0.05)

def call():
    opgen.show(ops.relu, target="cpu")
    assert len(runs) == 1

sys.addaudithook(stall)
fork_during(call, call)
""")


def test_the_child_starts_again_an_import_that_does_not_finish():
    run("""
opgen.forks._PATIENCE = 0

def stall(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("runtime/function.py"):
        reached.set(), forked.wait()

def call():
    assert opgen.ops.relu(-2.0, backend="numpy") == 0
    assert opgen.runtime.binding is sys.modules["opgen.runtime.binding"]

sys.addaudithook(stall)
fork_during(call, call)
""")


def test_the_locks_of_the_libraries_that_a_first_call_uses_are_free(tmp_path):
    script = """
import jinja2.lexer, tempfile
from opgen.runtime import cache

def call():
    tempfile.tempdir = None
    assert "relu" in opgen.show(opgen.ops.relu, target="cpu")
    cache.fetch(["key"], ".txt", lambda path: path.touch())

def hold():
    with tempfile._once_lock, jinja2.lexer._lexer_cache._wlock:
        reached.set(), forked.wait()

fork_during(hold, call)
"""
    run(script, OPGEN_CACHE_DIR=str(tmp_path))


def test_a_node_that_another_thread_has_half_made_is_the_childs_too():
    run("""
from opgen.ir.node import SCALAR, Kind, intern

def describe(node):
    shape = intern("shape_of", [node], None, Kind.SHAPE)
    reached.set(), forked.wait()
    return shape, SCALAR

def call():
    node = intern("input", (), "x", Kind.REAL, describe)
    assert node.shape.args[0] is node

fork_during(call, call)
""")
