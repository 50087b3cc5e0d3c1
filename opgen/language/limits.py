"""Bounds on an opdef, far above real use, so that a runaway file is refused and not waited for."""

FILE_BYTES = 2**20
YAML_DEPTH = 20
YAML_VALUES = 10_000  # with aliases expanded
FORMULA_DEPTH = 200
FORMULA_TOKENS = 200_000  # counting them is far quicker than parsing
OPERATIONS = 200_000  # with called ops inlined
CALL_DEPTH = 100
PIECES = 64
TABLE = 4096
NAME_LENGTH = 200
