"""Reading opdefs from disk: one file with its neighbours, or a whole folder."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from opgen.language import conditions, library
from opgen.language.definition import Definition
from opgen.language.library import Library, Reader, TooLarge
from opgen.language.operation import Operation
from opgen.language.schema import define, op_name
from opgen.language.source import OpdefError, Place, Source, error
from opgen.language.spelling import suggest_function
from opgen.language.strays import strays

_QUICK_OPERATIONS = 500


def compile_op(ops: Library, name: str) -> Operation:
    """The op, with its gradient built too, so that any fault in it shows now."""
    operation = ops[name]
    if operation.differentiable:
        _ = operation.backward
    return operation


def _raise(problem: OpdefError) -> Definition:
    raise problem


def _read_all(folder: Path) -> tuple[dict[str, Reader], list[OpdefError]]:
    """A reader for each op. A broken file's raises, should another op call it."""
    readers: dict[str, Reader] = {}
    found: dict[str, Definition] = {}
    problems = []
    for path in library.opdef_files(folder):
        try:
            definition = library.read(path)
        except OpdefError as problem:
            problems.append(problem)
            readers.setdefault(path.stem, partial(_raise, problem))
            continue
        # Case-insensitive file systems would give two such ops one generated file.
        other = found.setdefault(definition.name.casefold(), definition)
        if other is definition:
            readers[definition.name] = library.known(definition)
        else:
            cause = f"two ops are named `{definition.name}`"
            problems.append(
                error(definition.place, cause, f"the other is at {other.place}; rename one")
            )
            readers[definition.name] = partial(_raise, problems[-1])
    for definition in found.values():
        base = definition.name.removesuffix("_grad")
        if base != definition.name and base in readers:
            cause = f"`{definition.name}` is the name of the gradient of `{base}`"
            problems.append(error(definition.place, cause, "rename one of the two ops"))
    return readers, problems


def new_name(text: str, folder: Path) -> str:
    """`text` as the name of one more op in `folder`. An OpdefError says why it cannot be that."""
    place = Place(Source(str(folder / f"{text}.yaml")))
    name = op_name(text, place)
    stems = [path.stem for path in library.opdef_files(folder)] if folder.is_dir() else []
    for other in [*stems, *_read_all(folder)[0]] if stems else []:
        if other.casefold() == name.casefold() or other in (
            f"{name}_grad",
            name.removesuffix("_grad"),
        ):
            raise error(place, f"the op `{other}` exists already", "choose another name")
    return name


def load_folder(folder: Path) -> list[Operation]:
    """Every op of a folder. The OpdefError reports all the broken files."""
    readers, problems = _read_all(folder)
    ops = Library(readers, library.built_in())
    operations, sizes = [], {}
    for name in readers:
        try:
            sizes[name], _ = ops.measure(name)
        except OpdefError as problem:
            problems.append(problem)
    # What a runaway op calls is nearly as large, and would take long to compile for nothing.
    runaway = any(isinstance(problem, TooLarge) for problem in problems)
    for name in (name for name in sizes if not runaway or sizes[name] <= _QUICK_OPERATIONS):
        try:
            operations.append(compile_op(ops, name))
        except OpdefError as problem:
            problems.append(problem)
    if problems:
        raise OpdefError("\n\n".join(dict.fromkeys(map(str, problems))))
    return operations


def load_file(path: Path) -> Operation:
    definition = library.read(path)
    readers: dict[str, Reader] = {}
    if conditions.calls(definition):
        readers, _ = _read_all(path.parent)
    readers[definition.name] = library.known(definition)
    return compile_op(Library(readers, library.built_in()), definition.name)


def load_text(text: str) -> Operation:
    from opgen.language.reader import read_text

    definition = define(read_text(text, "<string>"))
    return compile_op(library.of([definition]), definition.name)


def _stem(path: Path) -> str:
    return path.name.partition(".")[0]


def find(name: str) -> Operation:
    """What OP means on the command line: a path, a name in ./opdefs, or a built-in name."""
    if Path(name).suffix.lower() in (".yaml", ".yml") or Path(name).is_file():
        return load_file(Path(name))
    readers = _read_all(Path("opdefs"))[0] if Path("opdefs").is_dir() else {}
    ops = Library(readers, library.built_in())
    if name not in ops:
        unread = [text for path, text in strays(Path("opdefs")).items() if _stem(path) == name]
        hint = unread[0] if unread else suggest_function(name, ops, "see `opgen list`")
        raise OpdefError(f"no op is named `{name}`\nhint: {hint}")
    return compile_op(ops, name)
