"""A function as one word of text, from which any later process can run and differentiate it.

The text is `label:version:data`, where the data is JSON, compressed by zlib and put in base64. So
it has a checksum, and no character that would need quoting in the code that others generate.
"""

from __future__ import annotations

import base64
import json
import re
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opgen.caching import cached_property
from opgen.hashing import blake2b
from opgen.ir import serial
from opgen.ir.node import Node
from opgen.language import library
from opgen.language.operation import Operation
from opgen.plan.call import Call
from opgen.plan.planner import Specialised
from opgen.runtime.function import Function

VERSION = 1
_MOST_BYTES = 8 << 20

_texts: weakref.WeakKeyDictionary[Function, str] = weakref.WeakKeyDictionary()
# A function of this process serves as itself, with its generated code and its loaded kernels.
_functions: weakref.WeakValueDictionary[str, Function] = weakref.WeakValueDictionary()


def label(name: str) -> str:
    return re.sub("[^A-Za-z0-9]+", "_", name)[:64].strip("_")


def digest(value: object) -> str:
    return blake2b(ascii(value).encode(), digest_size=12).hexdigest()


def packed(name: str, data: object) -> str:
    plain = json.dumps(data, separators=(",", ":")).encode()
    if len(plain) > _MOST_BYTES:
        raise ValueError(f"{name} is too large to be stored in a graph; fuse less")
    return f"{label(name)}:{VERSION}:{base64.urlsafe_b64encode(zlib.compress(plain)).decode()}"


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as problem:
        raise ValueError(
            f"opgen cannot read the stored graph `{label(name)}`, which is damaged or was written "
            f"by a newer opgen: {str(problem)[:200]}"
        ) from problem


@contextmanager
def reading(text: str) -> Iterator[Any]:
    """The data of `packed`. Whatever goes wrong while it is read is put down to the text."""
    name = text[:64].partition(":")[0]
    header = re.match(r"\w*:(\d{1,9}):", text[:80], re.ASCII)
    if header and int(header[1]) > VERSION:
        raise ValueError(
            f"the stored graph `{name}` has format {header[1]}, and this opgen reads up to "
            f"{VERSION}; upgrade opgen"
        )
    with _explained(name):
        serial.require(len(text) <= _MOST_BYTES, "it is too large")
        serial.require(header and int(header[1]), "it has no header")
        inflater = zlib.decompressobj()
        compressed = base64.b64decode(text.split(":", 2)[2], b"-_", validate=True)
        plain = inflater.decompress(compressed, _MOST_BYTES)
        serial.require(not inflater.unconsumed_tail, "it is too large")
        serial.require(inflater.eof and not inflater.unused_data, "its length is wrong")
        yield json.loads(plain)


class _Written:
    """A written backward, as the opdefs that it comes from. Only a gradient makes it read them."""

    def __init__(self, opdefs: Any) -> None:
        self.opdefs, self._digest = opdefs, digest(opdefs)

    def __repr__(self) -> str:
        return f"<stored backward {self._digest}>"

    @cached_property
    def _operation(self) -> Operation:
        with _explained("backward"):
            return library.from_carried(self.opdefs)[next(iter(self.opdefs))]

    def pullback(self, *args: Any) -> list[Node | None]:
        return self._operation.pullback(*args)


class _Stored(Function):
    def prepare(self, signatures: Sequence[Any]) -> tuple[Call, Specialised]:
        try:
            return super().prepare(signatures)
        except LookupError:  # only a damaged graph names an axis that it has not checked
            with _explained(self.name):
                raise


def text_of(function: Function) -> str:
    if function not in _texts:
        data = serial.to_data(
            function.graph,
            lambda rule: rule.opdefs if type(rule) is _Written else library.carried(rule),
        )
        # This is never read. It tells apart the functions that take different arguments.
        data["origin"] = digest([(each.name, *each[1:3]) for each in function.parameters])
        _texts[function] = packed(function.name, data)
    _functions[_texts[function]] = function
    return _texts[function]


def function_of(text: str) -> Function:
    function = _functions.get(text)
    if function is None:
        with reading(text) as data:
            function = _Stored(serial.from_data(data, _Written), prefix="stored")
        _texts[function], _functions[text] = text, function
    return function
