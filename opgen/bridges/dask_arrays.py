"""Calls on Dask arrays: lazy, and equal to the call on the whole arrays for any chunking."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import dask.array
import numpy as np
from dask.base import tokenize

from opgen.ir import dtypes, serial
from opgen.ir.node import Node
from opgen.plan.chunk_rounds import Round, RoundResult, rounds
from opgen.plan.chunking import Axes, Chunks, choose_chunks
from opgen.runtime import backends, binding
from opgen.runtime.function import Function
from opgen.runtime.seeds import Seeds

da: Any = dask.array  # its functions have no annotations

_NO_BLOCKS = np.empty(0, object)


def intercept(
    function: Function, arguments: Sequence[Any], out: Any, backend: str | None, seed: Any, _: Any
) -> list[Any]:
    """One Dask array for each output, or None where that is absent."""
    if out is not None:
        raise TypeError(f"{function.name}: Dask arrays take no `out=`; use dask.array.store")
    backends.check_name(function.name, backend)
    outlines = [_outline(function.name, *pair) for pair in zip(function.parameters, arguments)]
    signatures, arrays, on_device = function.bind(outlines)
    if on_device:
        raise TypeError(f"{function.name}: Dask arrays cannot be mixed with device arrays")
    call, specialised = function.prepare(signatures)
    # Drawn now, so that every chunk, and every computation of one, sees the same seeds.
    seeds = tuple(function.seeds(seed, specialised.draws))
    given = dict(zip(function.graph.parameters, arguments))
    lazy = {node: value for node, value in given.items() if isinstance(value, da.Array)}
    axes = Axes(call)
    chunks = choose_chunks(axes, {node: value.chunks for node, value in lazy.items()})
    builder = _Builder(axes, chunks, arrays | lazy, dict(zip(given, signatures)), backend, seeds)
    results: list[Any] = [None] * len(specialised.outputs)
    for each in rounds(axes, [family for family, sizes in chunks.items() if len(sizes) > 1]):
        blocks = builder.run(each)
        for at, result in enumerate(each.results):
            array = builder.pick(each, blocks, at)
            if result.output is None:
                builder.combine(result, array)
            else:
                results[result.output] = array
    return results


def _hollow(shape: Sequence[int], dtype: Any) -> Any:
    """An array that is there for its type, and takes no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _outline(op: str, parameter: binding.Parameter, value: Any) -> Any:
    if not isinstance(value, da.Array):
        return value
    what = f"{op}: `{parameter.name}`"
    if parameter.node.host:
        raise TypeError(f"{what} is an attribute; to pass a Dask array, make it an input")
    if any(map(math.isnan, value.shape)):
        raise ValueError(f"{what} has unknown chunk sizes; call its compute_chunk_sizes() first")
    kind = type(value._meta)
    if kind is not np.ndarray and not issubclass(kind, np.generic | np.memmap):
        raise TypeError(f"{what} must have NumPy arrays as chunks, not {kind.__name__}")
    return _hollow(value.shape, value.dtype.newbyteorder("="))


class _Window(NamedTuple):
    """One axis of an argument."""

    loop: int | None  # the axis of the round's blocks that it follows; None: always its first chunk
    edges: tuple[int, ...]  # of its chunks, from 0 to its whole length

    def span(self, block_id: Sequence[int]) -> range:
        place = 0 if self.loop is None else block_id[self.loop]
        return range(*self.edges[place : place + 2])


class _Array(NamedTuple):
    windows: list[_Window]
    dtype: str
    read: bool  # otherwise no block is sent, and only its type counts


@lru_cache(maxsize=256)
def _function(graph: bytes) -> Function:
    return Function(serial.loads(graph))


@dataclass(frozen=True)
class _Task:
    """Runs one round on one block. It holds all that a worker needs."""

    graph: bytes
    arguments: list[Any]
    windows: list[_Window]
    backend: str | None
    seeds: tuple[int, ...]

    def __call__(self, blocks: Sequence[Any], block_id: Sequence[int] = ()) -> tuple[Any, ...]:
        given, arguments = iter(blocks), list(self.arguments)
        for at, array in enumerate(self.arguments):
            if not isinstance(array, _Array):
                continue
            shape = [len(window.span(block_id)) for window in array.windows]
            dtype = dtypes.to_numpy(array.dtype)
            arguments[at] = (
                _as_declared(next(given), shape, dtype) if array.read else _hollow(shape, dtype)
            )
        arguments += [(window.span(block_id).start, window.edges[-1]) for window in self.windows]
        function = _function(self.graph)
        return tuple(function.execute(arguments, None, self.backend, Seeds(self.seeds)))


def _as_declared(block: Any, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    """Nothing makes a Dask array's blocks match its metadata, and draws are placed by that."""
    block = np.asanyarray(block)
    if block.shape != tuple(shape):
        raise ValueError(f"a Dask array declares a chunk of {tuple(shape)}, but has {block.shape}")
    return block.astype(dtype, copy=False)


def _gather(*blocks: Any) -> list[Any]:
    """Dask wraps a block in a list for each of its axes that the result lacks."""
    found = []
    for block in blocks:
        while isinstance(block, list):
            (block,) = block
        found.append(block)
    return found


def _pick(results: Sequence[Any], at: int, leading: int) -> Any:
    return results[at][(None,) * leading + (...,)]


class _Builder:
    """Adds rounds to the task graph. Indices are numbers: a round's loops come first."""

    def __init__(
        self,
        axes: Axes,
        chunks: Mapping[int, Chunks],
        arrays: Mapping[Node, Any],
        signatures: Mapping[Node, Any],
        backend: str | None,
        seeds: tuple[int, ...],
    ) -> None:
        self._axes, self._chunks, self._arrays = axes, chunks, dict(arrays)
        self._signatures, self._backend, self._seeds = signatures, backend, seeds

    def _chunked(self, node: Node) -> Any:
        """An input or a total, in the chunks of its families."""
        array = self._arrays[node]
        chunks = tuple(self._chunks[axis.family] for axis in self._axes.shape(node))
        if not isinstance(array, da.Array):
            array = da.from_array(array, chunks)
        self._arrays[node] = array if array.chunks == chunks else array.rechunk(chunks)
        return self._arrays[node]

    def _loops(self, each: Round, node: Node) -> list[int | None]:
        return [self._window(each, axis.family).loop for axis in self._axes.shape(node)]

    def _window(self, each: Round, family: int) -> _Window:
        loop = each.families.index(family) if family in each.families else None
        return _Window(loop, (0, *accumulate(self._chunks[family])))

    def run(self, each: Round) -> Any:
        """An array of the round's loops, whose every block is a tuple of results."""
        arguments, operands, spare = [], [], len(each.families)
        for node in (*self._signatures, *each.totals):
            if node not in self._arrays:
                arguments.append(self._signatures[node])
                continue
            loops = self._loops(each, node)
            windows = [self._window(each, axis.family) for axis in self._axes.shape(node)]
            dtype = self._arrays[node].dtype.name
            arguments.append(_Array(windows, dtype, node in each.reads))
            if node in each.reads:
                index = [spare + at if loop is None else loop for at, loop in enumerate(loops)]
                operands += [self._chunked(node), tuple(index)]
                spare += len(loops)
        sizes = {loop: self._chunks[family] for loop, family in enumerate(each.families)}
        covered = {loop for index in operands[1::2] for loop in index}
        meta = _NO_BLOCKS.reshape((0,) * len(sizes)) if sizes else np.empty((), object)
        gathered = da.blockwise(
            _gather,
            tuple(sizes),
            *operands,
            new_axes={loop: chunks for loop, chunks in sizes.items() if loop not in covered},
            align_arrays=False,
            meta=meta,
            name=f"gather-{tokenize(operands, sizes)}",
        )
        windows = [self._window(each, family) for family in each.windows]
        task = _Task(serial.dumps(each.graph), arguments, windows, self._backend, self._seeds)
        nodes = *each.graph.parameters, *each.graph.seeds, *(o.value for o in each.graph.outputs)
        identity = [node.digest for node in nodes], repr((arguments, windows))
        token = tokenize(gathered, identity, self._backend, self._seeds)
        return da.map_blocks(task, gathered, meta=meta, name=f"{each.graph.name}-round-{token}")

    def pick(self, each: Round, blocks: Any, at: int) -> Any:
        """One result. Part of a total starts with an axis for each loop to be combined."""
        node, dtype, *_ = each.results[at]
        loops, spare = self._loops(each, node), len(each.families)
        leading = [loop for loop in range(spare) if loop not in loops]
        index = [spare + axis if loop is None else loop for axis, loop in enumerate(loops)]
        sizes = dict(zip(index, map(int, self._axes.shape(node))))
        return da.blockwise(
            partial(_pick, at=at, leading=len(leading)),
            (*leading, *index),
            blocks,
            tuple(range(spare)),
            new_axes={name: size for name, size in sizes.items() if name >= spare},
            adjust_chunks=dict.fromkeys(leading, 1),
            align_arrays=False,
            meta=np.empty((0,) * (len(leading) + len(index)), dtypes.to_numpy(dtype)),
            name=f"{each.graph.name}-{tokenize(blocks, at)}",
        )

    def combine(self, result: RoundResult, parts: Any) -> None:
        """Makes a total available to later rounds."""
        over = tuple(range(parts.ndim - len(self._axes.shape(result.node))))
        self._arrays[result.node] = getattr(parts, result.how)(axis=over)
