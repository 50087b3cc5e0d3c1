"""Compiling a plan's kernels side by side, and telling a terminal why it waits."""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from opgen.runtime.native.threads import cpu_count

Key = Sequence[str]
Source = Callable[[], str]

PATIENCE = 3.0  # seconds, after which a terminal is told
_MOST_COMPILERS = 16  # for one plan: each takes about 100 MB


class SideBySide:
    """Calls `fetch` for each kernel, which calls that kernel's source only to compile it.

    So no thread starts while the cache has every kernel.
    """

    def __init__(
        self, fetch: Callable[[Key, Source], object], kernels: Iterable[tuple[Key, Source]]
    ) -> None:
        self._fetch, self._waiting = fetch, deque(kernels)
        self._helpers: list[threading.Thread] = []
        self._failures: list[BaseException] = []

    def run(self) -> None:
        """After a failure no further compiler starts. Ctrl-C also ends those that are running."""
        try:
            self._work()
            for helper in self._helpers:
                helper.join()
        except BaseException as interruption:
            from opgen.runtime import processes

            self._failures.append(interruption)
            processes.interrupt()
            raise
        if self._failures:
            raise self._failures[0]

    def _work(self, caught: type[BaseException] = Exception) -> None:
        while not self._failures:
            try:
                key, source = self._waiting.popleft()
            except IndexError:
                return
            try:
                self._fetch(key, partial(self._render, source))
            except caught as failure:
                self._failures.append(failure)

    def _render(self, source: Source) -> str:
        text = source()
        if any(not isinstance(failure, Exception) for failure in self._failures):
            raise KeyboardInterrupt
        if self._waiting and not self._helpers:
            self._start_helpers()
        return text

    def _start_helpers(self) -> None:
        count = min(len(self._waiting), cpu_count() - 1, _MOST_COMPILERS - 1)
        for _ in range(count):
            helper = threading.Thread(
                target=self._work, args=[BaseException], name="opgen-compile", daemon=True
            )
            self._helpers.append(helper)
            try:
                helper.start()
            except RuntimeError:  # No thread can start, so those that run do the work.
                self._helpers.pop()
                return


@contextlib.contextmanager
def announced(name: str) -> Iterator[None]:
    """If the block takes long and stderr is a terminal, it says there what is being compiled."""
    terminal, message = sys.stderr, f"opgen: compiling {name}; later runs will find it in the cache"

    def announce() -> None:
        with contextlib.suppress(OSError, ValueError):
            print(message, file=terminal, flush=True)

    timer = threading.Timer(PATIENCE, announce)
    timer.daemon = True
    # A program may have no stderr, or a closed one, or be unable to start a thread.
    with contextlib.suppress(AttributeError, ValueError, RuntimeError):
        if terminal.isatty():
            timer.start()
    try:
        yield
    finally:
        timer.cancel()
