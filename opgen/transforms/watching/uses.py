"""What one function's code does with the values that it names.

Values go by labels: the name of the variable or attribute that holds them, with `[]` added for each
subscript. Labels ignore whose attribute it is, so they can only overstate a value's uses.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from types import CodeType

from opgen.transforms.watching.bytecode import Form, Phrase, statements

_METADATA = frozenset({"shape", "dtype", "ndim", "size"})
_ADDING = frozenset({"append", "extend", "add"})
# The special attributes that lead to no value which the code could not reach by name.
_ORDINARY = frozenset(
    {*dir(int), *dir(float), *dir(list), "__name__", "__qualname__", "__module__", "__call__"}
    | {"__enter__", "__exit__", "__wrapped__", "__post_init__", "__traceback__", "__getattr__"}
    | {"__cause__", "__context__", "__missing__", "__next__", "__func__", "__mro__", "__get__"}
) - {"__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def format_fields(text: object) -> set[str]:
    """The attributes that a string reads if it serves as a format, as "{0.rate}" does."""
    fields = re.findall(r"\{\w*([.\[][^{}:!]*)", text) if type(text) is str and "{" in text else ()
    return {name for field in fields for name in re.findall(r"\w+", field)}


def _label(phrase: Phrase) -> str:
    if phrase.form is Form.ITEM:
        return (container := _label(phrase.parts[0])) and f"{container}[]"
    return phrase.name if phrase.form in (Form.VARIABLE, Form.ATTRIBUTE) else ""


def _is_self(phrase: Phrase) -> bool:
    if phrase.form is Form.CALL:
        return phrase.parts[0][:2] == (Form.VARIABLE, "super")
    return phrase.form in (Form.LOCAL, Form.VARIABLE) and phrase.name == "self"


@dataclass
class _Tracers:
    """The phrases that are sure to give tracers. See `Uses.computed_with`."""

    traced: set[str]
    plain: set[str]
    takes: Callable[[str, bool], bool]

    def __contains__(self, phrase: Phrase) -> bool:
        form, name, parts = phrase
        if form is Form.CALL:
            callee, *arguments = parts
            if callee.form is Form.ATTRIBUTE and callee.parts[0] in self:
                return True
            return self.takes(_label(callee), any(each in self for each in arguments))
        if form in (Form.OPERATOR, Form.IN_PLACE, Form.ITEM):
            return any(each in self for each in (parts[:1] if form is Form.ITEM else parts))
        if form is Form.LOCAL:
            return name not in self.plain
        return form is Form.VARIABLE and name in self.traced


class Uses:
    def __init__(self, code: CodeType) -> None:
        self.variables: set[str] = set()  # the globals, builtins and cells that it reads
        self.attributes: set[str] = set()  # the attributes that it reads
        self.tallies: set[str] = set()  # labels that it adds to: `n += 1`, `calls.append(1)`
        self.stores: set[str] = set()  # the variables and attributes that it assigns
        self.imports: set[str] = set()
        self.escaped: set[str] = set()  # labels of values with which it may do anything
        self.opened: set[str] = set()  # labels of values whose attributes it reads
        self.indexed: set[str] = set()
        self.reflects = False  # it reads attributes of `self` by computed names
        self.obscure: str | None = None  # a way in which it reaches values that it does not name
        self.operands: list[tuple[str, Phrase]] = []  # a label, and the operation that takes it
        self._assignments: list[tuple[str, Phrase]] = []  # to locals
        for statement in statements(code):
            self._use(statement)

    def _use(self, phrase: Phrase) -> None:
        self.escaped.add(_label(phrase))
        self._read(phrase)

    def _read(self, phrase: Phrase) -> None:
        """Notes that `phrase` is evaluated, and what that does with its parts."""
        form, name, parts = phrase
        if form is Form.VARIABLE:
            self.variables.add(name)
        elif form is Form.ATTRIBUTE:
            self._read_attribute(parts[0], name)
        elif form is Form.CONSTANT:
            self.attributes |= format_fields(name)
            self.escaped |= format_fields(name)
        elif form is Form.IMPORT:
            self.imports |= {name, name.partition(".")[0]}
            if parts[0] != Phrase(Form.CONSTANT, 0):
                self.obscure = "a relative import"
        elif form is Form.ITEM:
            self.indexed.add(_label(parts[0]))
            self._read(parts[0])
            self._use(parts[1])
        elif form is Form.STORE:
            self._store(*parts)
        elif form is Form.DISCARD and self._is_adding(parts[0]):
            method, *arguments = parts[0].parts
            self.attributes.add(method.name)
            self._tally(method.parts[0], arguments)
        elif form is Form.CALL and self._is_look_up(phrase):
            self._look_up(*parts[1:])
        else:
            for at, part in enumerate(parts):
                if form is Form.OPERATOR or (form in (Form.CALL, Form.IN_PLACE) and at):
                    self.operands.append((_label(part), phrase))
                elif form is not Form.IDENTITY:
                    self.escaped.add(_label(part))
                self._read(part)

    def _read_attribute(self, owner: Phrase, name: str) -> None:
        self._read(owner)
        if name in ("__dict__", "__getattribute__") and _is_self(owner):
            self.reflects = True
            return
        self.attributes.add(name)
        if name not in _METADATA:
            self.opened.add(_label(owner))
        if is_special(name) and name not in _ORDINARY:
            self.obscure = f"`{name}`"

    def _is_look_up(self, call: Phrase) -> bool:
        callee, *arguments = call.parts
        named = callee.form is Form.VARIABLE and callee.name in ("getattr", "hasattr")
        return (
            named
            and len(arguments) > 1
            and (_is_self(arguments[0]) or arguments[1].form is Form.CONSTANT)
        )

    def _look_up(self, owner: Phrase, name: Phrase, *default: Phrase) -> None:
        known = name.form is Form.CONSTANT
        self._use(Phrase(Form.ATTRIBUTE, str(name.name) if known else "__dict__", (owner,)))
        for each in (name, *default):
            self._use(each)

    def _is_adding(self, phrase: Phrase) -> bool:
        if phrase.form is not Form.CALL or phrase.parts[0].form is not Form.ATTRIBUTE:
            return False
        method = phrase.parts[0]
        return method.name in _ADDING and method.parts[0].form in (Form.VARIABLE, Form.ATTRIBUTE)

    def _tally(self, target: Phrase, others: Collection[Phrase], suffix: str = "") -> None:
        self.tallies.add(target.name + suffix)
        self.escaped.add(target.name)
        self._write(target, others)

    def _write(self, target: Phrase, others: Collection[Phrase]) -> None:
        for owner in target.parts:
            self.opened.add(_label(owner))
            self._read(owner)
        for each in others:
            self._use(each)

    def _store(self, target: Phrase, value: Phrase) -> None:
        adds = value.form in (Form.OPERATOR, Form.IN_PLACE) and value.parts[0] == target
        others = value.parts[1:] if adds else (value,)
        if target.form is Form.LOCAL:
            self._assignments.append((target.name, value))
            self._use(value)
        elif target.form is not Form.ITEM:
            self.stores.add(target.name)
            (self._tally if adds else self._write)(target, others)
        elif target.parts[0].form in (Form.VARIABLE, Form.ATTRIBUTE):
            self._tally(target.parts[0], (target.parts[1], *others), "[]" * adds)
        else:
            for each in (*target.parts, value):
                self._use(each)

    def computed_with(
        self, traced: set[str], plain: set[str], takes: Callable[[str, bool], bool]
    ) -> list[str]:
        """The labels of operands and arguments that may go elsewhere than into the trace.

        On entry, the variables in `traced` held tracers and those in `plain` did not. `takes` says
        whether the function with some label hands its arguments to the trace, given whether one of
        them is a tracer.
        """
        tracers = _Tracers(traced, set(plain), takes)
        while (
            more := {name for name, value in self._assignments if value not in tracers}
            - tracers.plain
        ):
            tracers.plain.update(more)
        return [label for label, operation in self.operands if operation not in tracers]


uses_of = functools.lru_cache(maxsize=1024)(Uses)
