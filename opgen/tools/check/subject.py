"""The op under test: its graphs, the functions that a user would call, and its opdef's lines."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from opgen import resources
from opgen.caching import cached_property
from opgen.ir.graph import Graph
from opgen.ir.node import ancestors
from opgen.language import folder, library
from opgen.language.definition import Definition
from opgen.language.source import OpdefError
from opgen.runtime import loaded
from opgen.runtime.op import op_of
from opgen.tools.samples import Sampler, rehearse


class Subject:
    """`op` is an op's function, or what the command line takes: a name or a path."""

    def __init__(self, op: object) -> None:
        if isinstance(op, str | os.PathLike):
            op = loaded.from_operation(folder.find(os.fspath(op)))
        found = op_of(op)
        if found is None or not callable(op):
            raise TypeError(
                f"opgen.check takes an op, its name or its opdef's path, not {type(op).__name__}"
            )
        self._op, direction = found
        self._public: dict[str, Callable[..., Any] | None] = {
            "backward": getattr(op, "grad", None),
            direction: op,
        }
        self.operation = self._op.operation
        self.name, self.definition = self.operation.name, self.operation.definition
        self.sampler = Sampler(self.operation)

    def graph(self, direction: str) -> Graph:
        return self.operation.forward if direction == "forward" else self.operation.backward.graph

    def is_loose(self, direction: str) -> bool:
        """Whether the CPU may compute some of it roughly, for a result of 16 bits."""
        return bool(getattr(self._op, direction).program.loose)

    @cached_property
    def derived(self) -> Graph | None:
        """The forward's own gradient, where the op's backward is something else."""
        operation, inputs = self.operation, tuple(self.operation.inputs)
        if not self.definition.backward and self.definition.saves == inputs:
            return None
        try:
            return operation.close(operation.derived_gradients, {}, (), inputs).graph
        except OpdefError:  # it calls an op that has no gradient
            return None

    @cached_property
    def reduces(self) -> bool:
        outputs = (output.value for output in self.operation.forward.outputs)
        return any(node.op == "reduce" for node in ancestors(outputs))

    def call(
        self, direction: str, arguments: Mapping[str, Any], backend: str, seed: int
    ) -> dict[str, Any]:
        """The results by name, from the public function where that is at hand."""
        graph = self.graph(direction)
        names = [node.param[0] for node in graph.parameters]
        if public := self._public.get(direction):
            keywords = {name: arguments[name] for name in names if name in arguments}
            results = public(**keywords, backend=backend, **({"seed": seed} if graph.seeds else {}))
            results = [results] if len(graph.outputs) == 1 else results
        else:
            function = getattr(self._op, direction)
            results = function.run(list(map(arguments.get, names)), backend=backend, seed=seed)
        return {output.name: result for output, result in zip(graph.outputs, results)}

    def refusal(self, arguments: Mapping[str, Any]) -> tuple[str, str] | None:
        """A gradient that the backward cannot compute from such arguments, and why."""
        function = self._op.backward
        given = [arguments.get(node.param[0]) for node in function.graph.parameters]
        names = [output.name for output in function.graph.outputs]

        def problem(wanted: list[bool]) -> str:
            try:
                rehearse(function.only(wanted), given)
            except (TypeError, ValueError) as raised:
                return f"{type(raised).__name__}: {raised}"
            return ""

        if not (whole := problem([True] * len(names))):
            return None
        alone = ((name, problem([name == other for other in names])) for name in names)
        return next((found for found in alone if found[1]), (names[0], whole))

    def _opdef_files(self) -> Iterator[Path]:
        folders = [Path("opdefs"), resources.OPDEFS]
        for public in filter(None, self._public.values()):
            if module := getattr(public, "__globals__", {}).get("__file__"):
                folders.insert(0, Path(module).parent.parent / "opdefs")
        for each in filter(Path.is_dir, folders):
            yield from sorted(library.opdef_files(each), key=lambda path: path.stem != self.name)

    @cached_property
    def _located(self) -> Definition:
        """A generated module carries its opdef without line numbers; the file has them."""
        for path in () if self.definition.place.source.lines else self._opdef_files():
            try:
                if (found := library.read(path)).plain() == self.definition.plain():
                    return found
            except OpdefError:
                continue
        return self.definition

    def lines(self, direction: str, output: str) -> list[str]:
        """The statements that assign an output or a gradient, each after its place."""
        definition, names = self._located, [output]
        item = definition.backward if direction == "backward" else definition.forward
        if item is None:
            item, names = definition.forward, [each.name for each in definition.outputs]
        target = re.compile(rf"(?<!\w)({'|'.join(map(re.escape, names))})(?!\w)[^=#]*=(?!=)")
        statements = list(enumerate(str(item.value).splitlines()))
        assigning = [(at, line) for at, line in statements if target.search(line.split("#")[0])]
        found = []
        for at, line in (assigning or statements)[-4:]:
            place = item.locate(at, len(line) - len(line.lstrip()))
            where = f"{place.source.path}:{place.line + 1}" if place.source.lines else self.name
            found.append(f"{where}: {line.strip()}")
        return found
