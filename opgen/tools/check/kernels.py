"""Compares what each back end computes with the graph's own value, in higher precision."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opgen.errors import BackendUnavailable
from opgen.ir import dtypes
from opgen.ir.node import Kind
from opgen.plan import slack
from opgen.runtime import backends as runtime_backends
from opgen.runtime.function import copier
from opgen.tools.check.bounds import FLOAT32, FLOAT64, Arithmetic, Bounds
from opgen.tools.check.cases import LAYOUTS
from opgen.tools.check.comparison import DECISIVE, Comparison, broken, refused, ulp_errors
from opgen.tools.check.interpret import Interpreter
from opgen.tools.check.precise import Array
from opgen.tools.check.subject import Subject
from opgen.tools.check.values import Sample

_CONDITIONED_ULPS = 256  # wider bounds than these are the formula's doing


def working_backends(named: Sequence[str] = ()) -> list[str]:
    """Those that run here. A named one that does not raises BackendUnavailable."""
    found = []
    for name in dict.fromkeys(named or runtime_backends.NAMES):
        try:
            copier("float32").run([np.zeros(4, np.float32)], backend=name)
        except BackendUnavailable:
            if named:
                raise
        else:
            found.append(name)
    return found


def _arithmetic(call: Interpreter) -> Arithmetic:
    """Kernels compute in the widest type of the call, and in float32 at least."""
    inputs = [call.host(node.dtype) for node in call.graph.inputs if node.kind is Kind.REAL]
    outputs = [call.dtype(node) for node in call.outputs.values() if node.kind is Kind.REAL]
    return FLOAT64 if "float64" in (list(filter(None, inputs)) or outputs) else FLOAT32


class _Expectation:
    """What one direction of a call must give."""

    def __init__(
        self, subject: Subject, direction: str, arguments: Mapping[str, Any], seed: int
    ) -> None:
        self.subject, self.direction, self.arguments, self.seed = (
            subject,
            direction,
            arguments,
            seed,
        )
        call = Interpreter(subject.graph(direction), arguments, seed)
        self.arithmetic = _arithmetic(call)
        self.is_loose = self.arithmetic is FLOAT32 and subject.is_loose(direction)
        self.exact = call.results(call.run(self.arithmetic))
        self.dtypes = {name: call.dtype(node) for name, node in call.outputs.items()}
        self.stored = {
            name: self.arithmetic.store(bounds, self.dtypes[name])
            for name, bounds in self.exact.items()
        }

    def outputs(self) -> dict[str, Array]:
        """Correctly rounded, so that a fault in a forward is not blamed on the backward too."""
        found = {}
        for name, bounds in self.stored.items():
            value = np.asarray(bounds.value, np.float64 if bounds.is_real else None)
            found[name] = value.astype(dtypes.to_numpy(self.dtypes[name]))
        return found

    def judge(self, backend: str, layout: str) -> Iterator[Comparison]:
        laid = {
            name: LAYOUTS[layout](value) if isinstance(value, np.ndarray) else value
            for name, value in self.arguments.items()
        }
        first = self.subject.graph(self.direction).outputs[0].name
        try:
            results = self.subject.call(self.direction, laid, backend, self.seed)
        except Exception as problem:  # whatever stops a kernel is a finding
            text = f"raised {type(problem).__name__}: {problem}"
            yield broken(backend, self.direction, first, text)
            return
        for name, value in self.arguments.items():
            if isinstance(value, np.ndarray) and laid[name].tobytes() != value.tobytes():
                yield broken(backend, self.direction, first, f"wrote to its input `{name}`")
        for name, result in results.items():
            wanted = name in self.exact and (self.dtypes[name], self.exact[name].value.shape)
            found = result is not None and (np.asarray(result).dtype.name, np.shape(result))
            if found != wanted:
                text = f"gave `{name}` as {found or None}, which should be {wanted or None}"
                yield broken(backend, self.direction, name, text)
            elif wanted:
                yield self._compare(backend, name, np.asarray(result))

    def _compare(self, backend: str, name: str, result: Array) -> Comparison:
        exact, stored, dtype = self.exact[name], self.stored[name], self.dtypes[name]
        if backend == "cpu" and dtype in dtypes.HALVES and self.is_loose:
            rough = self.arithmetic.round(exact, slack.MOST_ERROR / self.arithmetic.epsilon)
            stored = self.arithmetic.store(rough, dtype)
        got = (result.astype(np.float64) if exact.is_real else result).astype(exact.value.dtype)
        found = Comparison(
            backend,
            self.direction,
            name,
            got,
            stored._replace(value=exact.value if exact.is_real else stored.value),
            ~stored.admits(Bounds.exactly(got)),
            exact.within(DECISIVE),
            (backend, "exact"),
            dtype,
        )
        if not exact.is_real:
            return found
        epsilon, smallest = self.arithmetic.epsilon, self.arithmetic.smallest
        conditioned = exact.within(_CONDITIONED_ULPS * epsilon, _CONDITIONED_ULPS * smallest)
        ulps = ulp_errors(got, exact.value, stored.value, dtype)
        return found._replace(ulps=ulps, conditioned=conditioned)


def compare(subject: Subject, backends: Sequence[str], sample: Sample) -> list[Comparison]:
    """The forward and the backward, on each back end."""
    expectations = [_Expectation(subject, "forward", sample.inputs | sample.attrs, sample.seed)]
    found = []
    if subject.operation.differentiable:
        arguments = expectations[0].outputs() | sample.arguments
        if not (found := refused(subject, arguments)):
            expectations.append(_Expectation(subject, "backward", arguments, sample.seed))
    return found + [
        comparison
        for backend in backends
        for expectation in expectations
        for comparison in expectation.judge(backend, sample.layout)
    ]
