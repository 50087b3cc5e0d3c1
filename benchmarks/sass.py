"""Reads kernels' machine code (SASS): their resources, and the instructions that a thread issues.

Instructions are counted along the *aligned path*. Of the paths through a kernel that call no slow
subroutine, it is the one with the most global accesses of 16 bytes, then of 8, then of 4, and then
the longest. So it moves every pack, never element by element where it could be moved whole, and
takes the dearer side of each other branch. A predicated instruction always counts.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import opgen
from opgen.plan.call import Call
from opgen.plan.launch import Launch
from opgen.runtime.cuda.nvcc import Nvcc

ARCH = "sm_90"
_END = -1  # stands for the block that follows an EXIT
_LINE = re.compile(r"^(\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(?:@(\S+)\s+)?([\w.]+)(.*?)\s*;", re.M)
_SLOW_SUBROUTINE = re.compile(r"__cuda_sm\w*(div|rem|rcp|sqrt)|slowpath")
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


class Unreadable(Exception):
    """The code has a shape for which any count would be a guess."""


class Instruction(NamedTuple):
    guard: str  # such as P0 or !P0; empty if there is none
    opcode: str
    operands: str

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def width(self) -> int:
        """The bytes that it moves to or from global memory."""
        if self.name not in ("LDG", "STG", "LDGSTS"):
            return 0
        return next((_WIDTHS[part] for part in self.opcode.split(".") if part in _WIDTHS), 4)

    @property
    def is_conditional_branch(self) -> bool:
        return self.name in ("BRA", "EXIT") and (bool(self.guard) or "," in self.operands)


class Stretch(NamedTuple):
    """Instructions that run one after another, and the loops that lie among them."""

    code: tuple[Instruction, ...] = ()
    loops: tuple[Stretch, ...] = ()

    def executed(self, trips: int = 1) -> list[Instruction]:
        """`trips` is of each loop as compiled: a body unrolled twice makes half as many."""
        if trips != 1 and any(loop.loops for loop in self.loops):
            raise Unreadable("one trip count cannot describe nested loops")
        return [*self.code, *(each for loop in self.loops for each in loop.executed() * trips)]


class Counts(NamedTuple):
    instructions: int
    branches: int  # conditional ones
    divisions: int  # MUFU.RCP, of which each division and each reciprocal has one
    checked_divisions: int  # FCHK, which only a whole IEEE division has
    loaded: int  # bytes of global memory
    stored: int


class Kernel(NamedTuple):
    name: str
    registers: int
    spills: int  # bytes of stack and local memory for each thread
    shared: int  # static bytes, with any that the architecture reserves
    path: Stretch

    def counts(self, trips: int = 1) -> Counts:
        """For one thread, with `trips` trips around each loop."""
        return count(self.path.executed(trips))


class Cost(NamedTuple):
    """The kernels of one call."""

    source: str
    launches: Sequence[Launch]
    kernels: Sequence[Kernel]  # one for each launch

    def instructions_per_element(self, elements: int) -> float:
        total = 0
        for launch, kernel in zip(self.launches, self.kernels):
            threads = launch.tasks * launch.block[0] * launch.block[1]
            total += threads * kernel.counts(launch.trips).instructions
        return total / elements


def count(code: Sequence[Instruction]) -> Counts:
    return Counts(
        instructions=len(code),
        branches=sum(each.is_conditional_branch for each in code),
        divisions=sum(each.opcode.startswith("MUFU.RCP") for each in code),
        checked_divisions=sum(each.name == "FCHK" for each in code),
        loaded=sum(each.width for each in code if each.name != "STG"),
        stored=sum(each.width for each in code if each.name == "STG"),
    )


@dataclass
class _Block:
    stretch: Stretch
    successors: list[int] = field(default_factory=list)


def _opposite(guard: str) -> str:
    return guard[1:] if guard.startswith("!") else f"!{guard}"


def _guards_of_packs(code: Sequence[Instruction]) -> set[str]:
    """The guards that hold at the end of a block if its accesses of whole packs were made."""
    guards = set[str]()
    for each in code:
        written = set(re.findall(r"\w+", ",".join(each.operands.split(",")[:3])))
        guards = {g for g in guards if not written & {g.lstrip("!"), "PR"}}
        if each.guard and each.width >= 8:
            guards.add(each.guard)
    return guards


def _successors(code: Sequence[Instruction], following: int, labels: dict[str, int]) -> list[int]:
    last = code[-1]
    if last.name in ("BRX", "JMX", "JMP"):
        raise Unreadable(f"the target of {last.opcode} is not known")
    if last.name not in ("BRA", "EXIT") or last.opcode.startswith("BRA.DIV"):
        return [following]  # BRA.DIV is for a warp that has diverged
    target = _END if last.name == "EXIT" else labels[re.findall(r"\.L_x_\d+", last.operands)[0]]
    if not last.is_conditional_branch:
        return [target]
    # A pack's access is often predicated, and then a branch on that predicate skips its fallback.
    holding = _guards_of_packs(code[:-1])
    if target >= following or target == _END:
        taken, passed = last.guard in holding, _opposite(last.guard) in holding
        if taken != passed and "," not in last.operands:
            return [target if taken else following]
    return [target, following]


def _blocks(listing: str) -> dict[int, _Block]:
    """The basic blocks that the entry reaches, which leaves out the subroutines."""
    runs: list[list[Instruction]] = [[]]
    labels = {}
    for label, guard, opcode, operands in _LINE.findall(listing):
        if label:
            runs += [[]] if runs[-1] else []
            labels[label] = len(runs) - 1
            continue
        runs[-1].append(Instruction(guard, opcode, operands.strip()))
        if runs[-1][-1].name in ("BRA", "EXIT", "RET", "BRX", "JMX", "JMP"):
            runs.append([])
    blocks, waiting = dict[int, _Block](), [0]
    while waiting:
        at = waiting.pop()
        if at == _END or at in blocks:
            continue
        if not runs[at]:
            raise Unreadable("the code runs past its end")
        blocks[at] = _Block(Stretch(tuple(runs[at])), _successors(runs[at], at + 1, labels))
        waiting += blocks[at].successors
    return blocks


def _is_slow(block: _Block) -> bool:
    calls = [each for each in block.stretch.code if each.name == "CALL"]
    for call in calls:
        if not _SLOW_SUBROUTINE.search(call.operands):
            raise Unreadable(f"the call of {call.operands} is not a known slow path")
    return any(not call.guard for call in calls)


def _rank(stretch: Stretch) -> tuple[int, ...]:
    widths = [each.width for each in stretch.executed()]
    return widths.count(16), widths.count(8), widths.count(4), len(widths)


def _ordered(blocks: dict[int, _Block], start: int) -> tuple[list[int], list[tuple[int, int]]]:
    """The blocks that `start` reaches, each before its successors, and the edges that go back."""
    finished, back, seen = list[int](), list[tuple[int, int]](), {start}
    stack = {start: iter(blocks[start].successors)}
    while stack:
        at = next(reversed(stack))
        successor = next(stack[at], None)
        if successor is None:
            finished.append(stack.popitem()[0])
        elif successor in stack:
            back.append((at, successor))
        elif successor in blocks and successor not in seen:
            seen.add(successor)
            stack[successor] = iter(blocks[successor].successors)
    return finished[::-1], back


def _best(blocks: dict[int, _Block], start: int, ends: Iterable[int]) -> Stretch:
    """The path of the highest rank from `start` to one of `ends`, taking no edge that goes back."""
    order, back = _ordered(blocks, start)
    paths: dict[int, tuple[tuple[int, ...], tuple[int, ...]]] = {start: ((0, 0, 0, 0), ())}
    for at in order:
        rank, before = paths[at]
        paths[at] = tuple(map(sum, zip(rank, _rank(blocks[at].stretch)))), (*before, at)
        for successor in blocks[at].successors:
            if successor in blocks and (at, successor) not in back:
                paths[successor] = max(paths.get(successor, paths[at]), paths[at])
    found = [paths[at] for at in ends if at in paths]
    if not found:
        raise Unreadable("every path calls a subroutine or never ends")
    parts = [blocks[at].stretch for at in max(found)[1]]
    return Stretch(
        tuple(each for part in parts for each in part.code),
        tuple(loop for part in parts for loop in part.loops),
    )


def _loop(blocks: dict[int, _Block], head: int, latches: Sequence[int]) -> dict[int, _Block]:
    inside, waiting = {head: blocks[head]}, list(latches)
    while waiting:
        if (at := waiting.pop()) not in inside:
            inside[at] = blocks[at]
            waiting += [other for other, block in blocks.items() if at in block.successors]
    if head != 0 and 0 in inside:
        raise Unreadable("a loop has more than one entry")
    return inside


def _path(blocks: dict[int, _Block]) -> Stretch:
    """Makes one block of each loop, from the innermost outwards, and then finds the path."""
    if 0 not in blocks:
        raise Unreadable("every path calls a subroutine")
    while True:
        order, back = _ordered(blocks, 0)
        blocks = {at: blocks[at] for at in order}
        if not back:
            return _best(blocks, 0, [at for at in order if _END in blocks[at].successors])
        head = max((to for _, to in back), key=order.index)
        latches = [at for at, to in back if to == head]
        inside = _loop(blocks, head, latches)
        exits = [(at, to) for at in inside for to in inside[at].successors if to not in inside]
        leavers = [at for at, _ in exits]
        # A loop that does not test at its foot runs as far as its test once more.
        last = Stretch() if set(leavers) & set(latches) else _best(inside, head, leavers)
        stretch = Stretch(last.code, (_best(inside, head, latches), *last.loops))
        blocks = {at: block for at, block in blocks.items() if at not in inside}
        blocks[head] = _Block(stretch, [to for _, to in exits])


def aligned_path(listing: str) -> Stretch:
    """Of one kernel, as nvdisasm prints it."""
    blocks = _blocks(listing)
    path = _path({at: block for at, block in blocks.items() if not _is_slow(block)})
    if _rank(path)[:2] < _rank(_path(blocks))[:2]:
        raise Unreadable("some packs are moved only on a path that calls a subroutine")
    return path


def tool(name: str) -> str:
    """The path of cuobjdump or nvdisasm."""
    try:
        files = metadata.files(f"nvidia-cuda-{name}") or []
    except metadata.PackageNotFoundError:
        files = []
    found = next((str(each.locate()) for each in files if each.name == name), shutil.which(name))
    if not found:
        raise opgen.BackendUnavailable(f"no {name}: run `pip install nvidia-cuda-{name}`")
    return found


def read_cubin(cubin: bytes) -> dict[str, Kernel]:
    with tempfile.TemporaryDirectory(prefix="opgen-") as folder:
        file = Path(folder, "kernels.cubin")
        file.write_bytes(cubin)
        usage = subprocess.check_output([tool("cuobjdump"), "-res-usage", file], text=True)
        listing = subprocess.check_output([tool("nvdisasm"), "-c", file], text=True)
    parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.M)
    listings = dict(zip(parts[1::2], parts[2::2]))
    kernels = {}
    for name, line in re.findall(r"Function (\w+):\n(.*)", usage):
        used = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
        try:
            path = aligned_path(listings[name])
        except Unreadable as problem:
            raise Unreadable(f"{name}: {problem}") from None
        spills = used["STACK"] + used["LOCAL"]
        kernels[name] = Kernel(name, used["REG"], spills, used["SHARED"], path)
    return kernels


def read_source(source: str, arch: str = ARCH) -> list[Kernel]:
    """The `extern "C"` kernels of CUDA source, in its order, compiled as opgen compiles its own."""
    kernels = read_cubin(Nvcc().cubin([source], lambda: source, arch))
    return sorted(kernels.values(), key=lambda each: source.rindex(f" {each.name}("))


def cost(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Cost:
    """Of `f(*args, **kwargs)` on CUDA. The arrays are never read, so `np.empty` will do."""
    launches, make_plan = list[Launch](), Call.plan

    def record(*arguments: Any, **options: Any) -> Any:
        plan = make_plan(*arguments, **options)
        launches[:] = plan.launches
        return plan

    with mock.patch.object(Call, "plan", record):
        source = opgen.show(f, *args, target="cuda", **kwargs)
    kernels = read_source(source)
    if len(kernels) != len(launches):
        raise Unreadable(f"there are {len(kernels)} kernels for {len(launches)} launches")
    return Cost(source, launches, kernels)
