"""A graph as bytes, for another process that runs the same opgen.

Nodes are listed flat, since pickle would recurse through a deep graph, and are interned again as
they are read. Written backwards do not travel: strip the graph first, as `Program` does.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

from opgen.ir import build
from opgen.ir.graph import Graph
from opgen.ir.node import Node, intern, walk


def _parts(node: Node) -> tuple[Node, ...]:
    """An input's shape and dtype are made from it, and any other array's are made before it."""
    if node.host or node.op == "input":
        return node.args
    return (*node.args, node.shape, node.dtype)


def dumps(graph: Graph) -> bytes:
    numbers: dict[Node, int] = {}

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Node):
                return None
            for node in walk([value], lambda node: [p for p in _parts(node) if p not in numbers]):
                numbers.setdefault(node, len(numbers))
            return numbers[value]

    body = io.BytesIO()
    Writer(body).dump(graph)
    if any(node.op == "call" for node in numbers):
        raise ValueError(f"{graph.name} still holds a written backward")
    rows = [
        (node.op, node.param, node.kind, node.host, [numbers[part] for part in _parts(node)])
        for node in numbers
    ]
    return pickle.dumps((rows, body.getvalue()))


def loads(data: bytes) -> Graph:
    """Like any pickle, `data` must be trusted."""
    rows, body = pickle.loads(data)
    nodes: list[Node] = []
    for op, param, kind, host, numbers in rows:
        parts = [nodes[number] for number in numbers]
        if host:
            nodes.append(intern(op, parts, param, kind))
        elif op == "input":
            nodes.append(build.array_input(param[0], kind, param[1]))
        else:
            nodes.append(intern(op, parts[:-2], param, kind, lambda _, p=parts: (p[-2], p[-1])))  # type: ignore[misc]

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: Any) -> Node:
            return nodes[int(number)]

    graph: Graph = Reader(io.BytesIO(body)).load()
    return graph
