"""The one node type that every graph is made of.

A graph knows no sizes and no ranks. Its *array* nodes are computed by kernels. Its *host* nodes
are evaluated once per call: attributes and expressions of them, and also shapes, axes and dtypes.
Each array node points to the host nodes that give its shape and dtype.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from opgen.hashing import blake2b

T = TypeVar("T")


class Kind(enum.IntEnum):
    """What a node holds. The three numeric kinds are in promotion order."""

    BOOL = 0
    INT = 1
    REAL = 2
    TEXT = 3  # an enum attribute
    AXES = 4
    SHAPE = 5
    ORDER = 6  # for each axis of a result, the source axis or None
    DTYPE = 7
    SEED = 8
    CALL = 9  # the results of an op with a written backward

    @property
    def numeric(self) -> bool:
        return self <= Kind.REAL


class Node:
    """Interned and immutable, so equal expressions are one object. `build` constructs them."""

    __slots__ = ("__weakref__", "args", "digest", "dtype", "host", "kind", "op", "param", "shape")

    op: str
    args: tuple[Node, ...]
    param: Any
    kind: Kind
    host: bool
    digest: bytes  # of the structure: the same in every process
    shape: Node
    dtype: Node  # evaluates to None where nothing fixes it, as for a Python scalar

    def __repr__(self) -> str:
        return f"<{self.op}{'' if self.param is None else f' {self.param!r}'}>"


_interned: weakref.WeakValueDictionary[bytes, Node] = weakref.WeakValueDictionary()
_publishing: dict[bytes, Node] = {}

Describe = Callable[[Node], tuple[Node, Node]]


def intern(
    op: str, args: Sequence[Node], param: object, kind: Kind, describe: Describe | None = None
) -> Node:
    """The node with this structure. `describe` gives an array's shape and dtype; hosts lack it."""
    head = f"{op} {kind.value} {describe is None} {param!r} ".encode(errors="surrogatepass")
    digest = blake2b(head + b"".join([arg.digest for arg in args]), digest_size=16).digest()
    node = _interned.get(digest)
    if node is not None:
        return node
    node = Node()
    node.op, node.args, node.param, node.kind = op, tuple(args), param, kind
    node.host, node.digest = describe is None, digest
    # dict.setdefault is atomic, so racing threads agree on a node without a lock that a fork
    # could leave held. They agree before `describe`, which may intern nodes that hold this one.
    node = _publishing.setdefault(digest, node)
    if describe is not None:
        try:
            node.shape, node.dtype = describe(node)
        except Exception:
            _publishing.pop(digest, None)
            raise
    elif kind not in (Kind.SHAPE, Kind.DTYPE):
        node.shape, node.dtype = SCALAR, _HOST_DTYPES.get(kind, WEAK)
    node = _interned.setdefault(digest, node)
    _publishing.pop(digest, None)
    return node


SCALAR = intern("broadcast_shapes", (), None, Kind.SHAPE)
WEAK = intern("promote", (), None, Kind.DTYPE)
_HOST_DTYPES = {
    Kind.BOOL: intern("const", (), "bool", Kind.DTYPE),
    Kind.INT: intern("const", (), "int64", Kind.DTYPE),
}


def walk(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable from `roots`, children first. Iterative: graphs can be very deep."""
    order: list[T] = []
    seen: set[T] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(children(root)))]
        while stack:
            item, pending = stack[-1]
            for child in pending:
                if child not in seen:
                    seen.add(child)
                    stack.append((child, iter(children(child))))
                    break
            else:
                order.append(item)
                stack.pop()
    return order


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they are built from, arguments first."""
    return walk(roots, lambda node: node.args)


def arrays(roots: Iterable[Node]) -> list[Node]:
    """The array nodes whose values, not just whose shapes, the roots are computed from."""
    return walk(
        (root for root in roots if not root.host),
        lambda node: [arg for arg in node.args if not arg.host],
    )
