"""A function's bytecode as a list of expressions, in the same terms on every version of Python.

Only straight runs of common instructions are followed. At any other instruction, all that is on the
stack counts as used in an unknown way, so a newer Python loses precision and nothing else.
"""

from __future__ import annotations

import dis
import enum
from types import CodeType
from typing import Any, NamedTuple


class Form(enum.Enum):
    """What a phrase is. The comments give its parts."""

    UNKNOWN = enum.auto()
    CONSTANT = enum.auto()
    LOCAL = enum.auto()
    VARIABLE = enum.auto()  # none: a global, a builtin or a cell
    IMPORT = enum.auto()  # the level, the names
    ATTRIBUTE = enum.auto()  # the owner
    ITEM = enum.auto()  # the container, the key
    OPERATOR = enum.auto()  # the operands
    IN_PLACE = enum.auto()  # the operands
    IDENTITY = enum.auto()  # the operands of `is`
    CALL = enum.auto()  # the function, the arguments
    STORE = enum.auto()  # the target, the value
    DISCARD = enum.auto()  # the value


class Phrase(NamedTuple):
    form: Form
    name: Any = ""  # for a constant, its value
    parts: tuple[Phrase, ...] = ()


_UNKNOWN = Phrase(Form.UNKNOWN)
_NULL = Phrase(Form.UNKNOWN, "null")  # the filler beside a function that is about to be called
_IDLE = {"RESUME", "NOP", "EXTENDED_ARG", "PRECALL", "KW_NAMES", "MAKE_CELL", "COPY_FREE_VARS"}
# For each call, how many values lie below its arguments, and how many above.
_CALLS = {
    "CALL": (2, 0),
    "CALL_KW": (2, 1),
    "CALL_METHOD": (2, 0),
    "CALL_FUNCTION": (1, 0),
    "CALL_FUNCTION_KW": (1, 1),
}
# Python 3.10's shuffles: the new top of the stack, as positions in the old one.
_SHUFFLES = {
    "DUP_TOP": (0, 0),
    "DUP_TOP_TWO": (0, 1, 0, 1),
    "ROT_TWO": (1, 0),
    "ROT_THREE": (2, 0, 1),
}


class _Reader:
    def __init__(self) -> None:
        self.statements: list[Phrase] = []
        self._stack: list[Phrase] = []

    def flush(self) -> None:
        self.statements += self._stack
        self._stack.clear()

    def _pop(self, count: int) -> tuple[Phrase, ...]:
        return tuple(
            reversed([self._stack.pop() if self._stack else _UNKNOWN for _ in range(count)])
        )

    def _push(self, form: Form, name: Any = "", count: int = 0) -> None:
        self._stack.append(Phrase(form, name, self._pop(count)))

    def _store(self, form: Form, name: str = "", count: int = 0) -> None:
        target = Phrase(form, name, self._pop(count))
        self.statements.append(Phrase(Form.STORE, "", (target, *self._pop(1))))

    def _call(self, below: int, count: int, above: int) -> None:
        arguments = self._pop(count + above)
        callee = [phrase for phrase in self._pop(below) if phrase is not _NULL]
        callee = callee if len(callee) == 1 else [_UNKNOWN, *callee]
        self._stack.append(Phrase(Form.CALL, "", (*callee, *arguments)))

    def read(self, instruction: dis.Instruction) -> None:
        op, name, count = instruction.opname, instruction.argval, instruction.arg or 0
        if op in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._push(Form.CONSTANT, name)
        elif op in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD"):
            on_top = op in ("LOAD_ATTR", "LOAD_METHOD")
            phrase = Phrase(Form.ATTRIBUTE if on_top else Form.VARIABLE, name, self._pop(on_top))
            fillers = dis.stack_effect(instruction.opcode, count) + on_top - 1
            self._stack += [*[_NULL] * fillers, phrase]
        elif op.startswith(("LOAD_FAST", "STORE_FAST")):  # one instruction may do two of these
            steps = [word for word in op.split("_") if word in ("LOAD", "STORE")]
            for step, local in zip(steps, name if isinstance(name, tuple) else [name]):
                (self._push if step == "LOAD" else self._store)(Form.LOCAL, local)
        elif op in ("STORE_GLOBAL", "STORE_DEREF"):
            self._store(Form.VARIABLE, name)
        elif op == "STORE_ATTR":
            self._store(Form.ATTRIBUTE, name, 1)
        elif op == "STORE_SUBSCR":
            self._store(Form.ITEM, "", 2)
        elif op == "BINARY_SUBSCR" or (op == "BINARY_OP" and instruction.argrepr == "[]"):
            self._push(Form.ITEM, "", 2)
        elif op.startswith("INPLACE_") or (op == "BINARY_OP" and instruction.argrepr[-1] == "="):
            self._push(Form.IN_PLACE, "", 2)
        elif op == "COMPARE_OP" or (op.startswith("BINARY_") and op != "BINARY_SLICE"):
            self._push(Form.OPERATOR, "", 2)
        elif op == "UNARY_NEGATIVE":
            self._push(Form.OPERATOR, "", 1)
        elif op == "IS_OP":
            self._push(Form.IDENTITY, "", 2)
        elif op.startswith("POP_JUMP") and op.endswith("NONE"):
            self._push(Form.IDENTITY, "", 1)
            self.flush()
        elif op in _CALLS:
            self._call(_CALLS[op][0], count, _CALLS[op][1])
        elif op == "IMPORT_NAME":
            self._push(Form.IMPORT, name, 2)
        elif op == "BUILD_TUPLE":
            self._push(Form.UNKNOWN, "", count)
        elif op == "POP_TOP":
            self.statements.append(Phrase(Form.DISCARD, "", self._pop(1)))
        elif op == "PUSH_NULL":
            self._stack.append(_NULL)
        elif op == "COPY":
            top = self._pop(count)
            self._stack += [*top, top[0]]
        elif op == "SWAP":
            first, *middle, last = self._pop(count)
            self._stack += [last, *middle, first]
        elif op in _SHUFFLES:
            top = self._pop(max(_SHUFFLES[op]) + 1)
            self._stack += [top[at] for at in _SHUFFLES[op]]
        elif op not in _IDLE:
            self.flush()
            self.statements += _mentions(instruction)


def _mentions(instruction: dis.Instruction) -> list[Phrase]:
    """The worst that an instruction which is not followed may do with its name."""
    op, name = instruction.opname, instruction.argval
    if op == "MATCH_CLASS":  # it reads attributes whose names are data
        return [Phrase(Form.ATTRIBUTE, "__match_args__", (_UNKNOWN,))]
    if op == "LOAD_SUPER_ATTR":
        return [
            Phrase(
                Form.ATTRIBUTE, name, (Phrase(Form.CALL, "", (Phrase(Form.VARIABLE, "super"),)),)
            )
        ]
    if instruction.opcode in dis.hasname:
        return [Phrase(Form.VARIABLE, name), Phrase(Form.ATTRIBUTE, name, (_UNKNOWN,))]
    if instruction.opcode in dis.hasfree and op != "LOAD_CLOSURE":
        return [Phrase(Form.VARIABLE, name)]
    if instruction.opcode in dis.haslocal:
        names = name if isinstance(name, tuple) else [name]
        return [Phrase(Form.STORE, "", (Phrase(Form.LOCAL, each), _UNKNOWN)) for each in names]
    return []


def statements(code: CodeType) -> list[Phrase]:
    """Every expression of `code` that is not part of another. Nested functions are left out."""
    reader = _Reader()
    for instruction in dis.Bytecode(code):
        if instruction.is_jump_target:
            reader.flush()
        reader.read(instruction)
    reader.flush()
    return reader.statements
