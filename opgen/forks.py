"""Keeps a child usable when it is forked while another thread is in its first call.

That thread does not exist in the child, so any lock that it held stays held. opgen renews its own
locks where it makes them. This is about those of Python's imports, and of the libraries it calls.
"""

import _thread
import os
import sys
import time
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FrameType

_PATIENCE = 2.0  # seconds that a fork waits for an import that gets no further
_PACKAGE = os.path.dirname(__file__) + os.sep


def _imports_for_opgen(frame: FrameType | None) -> bool:
    ours = importing = False
    while frame is not None and not (ours and importing):
        file = frame.f_code.co_filename
        if file == "<frozen importlib._bootstrap>":
            importing = True
        elif file.startswith(_PACKAGE) and (importing or frame.f_code.co_name == "<module>"):
            ours = True
        frame = frame.f_back
    return ours and importing


def _await_imports() -> None:
    """Let other threads finish opgen's imports, since not every module can be run twice."""
    me, modules, deadline = _thread.get_ident(), -1, 0.0
    while any(_imports_for_opgen(at) for who, at in sys._current_frames().items() if who != me):
        if modules != len(sys.modules):
            modules, deadline = len(sys.modules), time.monotonic() + _PATIENCE
        elif time.monotonic() > deadline:
            return
        time.sleep(0.002)


class _Unfinished:
    """Finds a half-imported module again, so that its submodules keep their parent."""

    def __init__(self) -> None:
        self.specs: dict[str, ModuleSpec] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return self.specs.pop(name, None)


def _release_imports() -> None:
    """Have the child start again, when it needs them, the imports that were still under way."""
    locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    unfinished = _Unfinished()
    for name, reference in list(locks.items()):
        if getattr(reference(), "owner", None) == _thread.get_ident():
            continue
        locks.pop(name, None)
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is not None and getattr(spec, "_initializing", False):
            module = sys.modules.pop(name)
            if type(spec.loader) is SourceFileLoader:
                vars(spec.loader)["create_module"] = lambda _, module=module: module
                unfinished.specs[name] = spec
    if unfinished.specs:
        sys.meta_path.insert(0, unfinished)


def _renew_locks() -> None:
    lexers = getattr(sys.modules.get("jinja2.lexer"), "_lexer_cache", None)
    for owner, name in (
        (sys.modules.get("tempfile"), "_once_lock"),
        (sys.modules.get("sysconfig"), "_CONFIG_VARS_LOCK"),
        (lexers, "_wlock"),
    ):
        if lock := getattr(owner, name, None):
            setattr(
                owner, name, type(lock)() if hasattr(lock, "_is_owned") else _thread.allocate_lock()
            )


os.register_at_fork(before=_await_imports, after_in_child=_release_imports)
os.register_at_fork(after_in_child=_renew_locks)
