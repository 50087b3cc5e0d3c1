"""Running a compiler so that none of its processes outlives the wait for it."""

import atexit
import contextlib
import os
import signal
from collections.abc import Sequence
from pathlib import Path

# The shell leads a process group of its own. Its input is a pipe that only we could write to, so
# the pipe closes however we end, by SIGKILL too, and then the shell kills the whole group.
_SHELL = """
exec 3<&0 </dev/null
{ read -r _ <&3; kill -s KILL 0; } &
watcher=$!
(if [ -n "$1" ]; then cd "$1" || exit; fi; shift; exec "$@") 3<&-
status=$?
{ kill -s KILL $watcher; wait $watcher; } 2>/dev/null
exit $status
"""

_lifelines: dict[int, int] = {}  # our end of each running shell's pipe, and the shell's process
_interrupted: set[int] = set()


def run(command: Sequence[str], folder: Path, inside: bool = False) -> tuple[int, str]:
    """Return the status and the output of `command`, whose temporary files go to `folder`.

    With `inside` it runs in that folder, so that no odd character of the path can trouble it.
    """
    # A pipe would stay open, and block us, in any child that another thread forks meanwhile.
    # So would the one that `subprocess` opens for itself.
    log = folder / "output.txt"
    arguments = ["sh", "-c", _SHELL, "sh", str(folder) if inside else "", *command]
    log.write_bytes(b"")
    reader, writer = os.pipe()
    shell = _lifelines[writer] = 0
    try:
        shell = _lifelines[writer] = os.posix_spawn(
            "/bin/sh",
            arguments,
            {**os.environ, "TMPDIR": "." if inside else str(folder)},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, reader, 0),
                (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setpgroup=0,
        )
        status = _wait(shell)
    except BaseException:
        if shell:
            _kill(shell)
            _wait(shell)
        raise
    finally:
        os.close(reader)
        if _lifelines.pop(writer, None) is not None:
            os.close(writer)
    if shell in _interrupted:
        _interrupted.discard(shell)
        raise KeyboardInterrupt
    return status, log.read_text("utf-8", "replace")


@atexit.register
def interrupt() -> None:
    """End the compilers of all threads, where `run` then raises KeyboardInterrupt."""
    for shell in filter(None, list(_lifelines.values())):
        _interrupted.add(shell)
        _kill(shell)


def _kill(shell: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(shell, signal.SIGKILL)


def _wait(shell: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(shell, 0)[1])
    except ChildProcessError:  # The program ignores SIGCHLD, or reaps its children itself.
        return 0


def _disown() -> None:
    while _lifelines:
        os.close(_lifelines.popitem()[0])


os.register_at_fork(after_in_child=_disown)
