"""Runs every comparison that applies to an op, and gathers the report."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from opgen.ir.dtypes import FLOATS
from opgen.language.source import OpdefError, error
from opgen.runtime import processes
from opgen.runtime.native.threads import get_num_threads
from opgen.tools.check import cases, gradients, kernels, values
from opgen.tools.check import reference as references
from opgen.tools.check.cases import Case
from opgen.tools.check.comparison import Comparison, Judge
from opgen.tools.check.report import Failure, Report, Tally, failure
from opgen.tools.check.shrink import shrink
from opgen.tools.check.subject import Subject
from opgen.tools.check.values import Reach, Sample

Progress = Callable[[int, int], None]  # told how many trials are done, and of how many

_MAX_WORKERS = 8  # they mostly wait for compilers; the rest of the work holds the GIL


class Trial(NamedTuple):
    judge: Judge
    case: Case
    reaches: Sequence[Reach]
    compiles: bool = False


class _Outcome(NamedTuple):
    tallies: list[tuple[tuple[str, str, str], Tally]]
    failed: list[tuple[Sample, Comparison]]


def _index_reaches(subject: Subject, case: Case, any_call: bool) -> list[Reach]:
    """A kernel must stand any call. Two formulas need agree only where hints and promises hold."""
    uses = subject.sampler.indices(case.attrs, case.shapes).uses
    hinted = not uses.keys().isdisjoint(subject.definition.samples.ranges)
    barred = {Reach.STRAY: hinted, Reach.REPEATED: any(use.unique for use in uses.values())}
    return [reach for reach in barred if uses and (any_call or not barred[reach])]


def kernel_trials(subject: Subject, backends: Sequence[str], chosen: Sequence[Case]) -> list[Trial]:
    judge = partial(kernels.compare, subject, backends)
    reaches = (Reach.ORDINARY, Reach.WIDE, Reach.EXTREME)
    return [
        Trial(judge, case, [*reaches, *_index_reaches(subject, case, any_call=True)], compiles=True)
        for case in chosen
    ]


def gradient_trials(subject: Subject, chosen: Sequence[Case]) -> list[Trial]:
    judge = partial(gradients.compare, subject)
    switches = [each.name for each in subject.sampler.attrs if each.type != "float"]
    trials: list[Trial] = []
    met: set[str] = set()
    for case in chosen if subject.operation.differentiable else []:
        reaches = [Reach.ORDINARY, Reach.WIDE, Reach.FAR, *_index_reaches(subject, case, False)]
        # Samples cost time, so each branch is scaled once, and only the first by every factor.
        branch = repr([*map(case.attrs.get, switches), *case.shapes])
        if not met:
            reaches += values.SCALED
        elif subject.reduces and branch not in met:
            reaches.append(Reach.TINY)
        met.add(branch)
        trials.append(Trial(judge, case._replace(dtype="float64"), reaches))
    return trials


def _all_trials(
    subject: Subject,
    backends: Sequence[str],
    dtypes: Sequence[str],
    reference: references.Reference | None,
) -> list[Trial]:
    branches = cases.branch_cases(subject)
    formulas = [*branches, *cases.shape_cases(subject)]
    trials = kernel_trials(subject, backends, cases.kernel_cases(subject, branches, dtypes))
    trials += gradient_trials(subject, [*formulas, *cases.deeper_cases(subject)])
    if subject.operation.differentiable and subject.derived:
        trials += [Trial(partial(gradients.non_finite, subject), c, [Reach.FAR]) for c in branches]
    if reference is not None:
        judge = partial(references.compare, subject, reference)
        # A reference has one spelling of each attribute, and takes arrays.
        usual = [case for case in formulas if case.attrs.keys() == branches[0].attrs.keys()]
        wide = [case._replace(dtype="float64", scalars=False) for case in usual]
        reaches = (Reach.ORDINARY, Reach.WIDE, *[Reach.SMALL] * subject.reduces)
        for case in wide:  # and it gets no stray, on which NumPy's indexing would raise
            repeats = {Reach.REPEATED}.intersection(_index_reaches(subject, case, False))
            trials.append(Trial(judge, case, [*reaches, *repeats]))
    return trials


@np.errstate(all="ignore")
def _attempt(subject: Subject, trial: Trial) -> _Outcome:
    outcome = _Outcome([], [])
    indices = subject.sampler.indices(trial.case.attrs, trial.case.shapes)
    for sample in values.draw(subject, trial.case, trial.reaches):
        # Different indices may still name one slot, where the formula wraps them or looks them up.
        if not trial.compiles and not indices.are_unique(sample.inputs):
            continue
        for each in trial.judge(sample):
            key = each.check, each.direction, trial.case.dtype
            outcome.tallies.append((key, Tally.of(sample, each)))
            if each.failed:
                outcome.failed.append((sample, each))
    return outcome


def run(subject: Subject, trials: Sequence[Trial], progress: Progress | None = None) -> Report:
    report = Report(subject.name)
    first_failures: dict[tuple[str, str], tuple[Judge, Sample, Comparison]] = {}
    pool = ThreadPoolExecutor(min(get_num_threads(), _MAX_WORKERS))
    try:
        started = [trial.compiles and pool.submit(_attempt, subject, trial) for trial in trials]
        # The rest run here meanwhile, so a user's reference need not be safe in threads.
        queue = sorted(zip(trials, started), key=lambda pair: pair[0].compiles)
        for done, (trial, future) in enumerate(queue, 1):
            outcome = future.result() if future else _attempt(subject, trial)
            for key, tally in outcome.tallies:
                report.tallies.setdefault(key, Tally()).add(tally)
            for sample, each in outcome.failed:
                first_failures.setdefault((each.check, each.direction), (trial.judge, sample, each))
            if progress:
                progress(done, len(trials))
    except KeyboardInterrupt:
        processes.interrupt()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
    if any(check == "derived gradient" for check, _ in first_failures):
        first_failures.pop(("finite differences", "backward"), None)  # the same fault again
        first_failures.pop((gradients.NON_FINITE, "backward"), None)
        report.tallies = {k: t for k, t in report.tallies.items() if k[0] != gradients.NON_FINITE}
    with np.errstate(all="ignore"):
        for judge, sample, comparison in first_failures.values():
            found = failure(subject, *shrink(subject, judge, sample, comparison))
            (report.notes if comparison.advisory else report.failures).append(found)
    return report


def check_op(
    subject: Subject,
    backends: Sequence[str],
    dtypes: Sequence[str] = FLOATS,
    reference: references.Reference | None = None,
    progress: Progress | None = None,
) -> Report:
    """An op that cannot be called or checked, or is NaN wherever it is tried, has not passed."""
    try:
        report = run(subject, _all_trials(subject, backends, dtypes, reference), progress)
    except OpdefError as problem:
        return Report(subject.name, failures=[Failure("samples", str(problem))])
    except Exception as problem:  # the other ops of this run still get their verdicts
        frame = traceback.extract_tb(problem.__traceback__)[-1]
        message = (
            f"{subject.name}: the check itself stopped on {type(problem).__name__}: {problem}\n"
            f"    in {frame.name}, {frame.filename}:{frame.lineno}"
        )
        return Report(subject.name, failures=[Failure("internal error", message)])
    forward = [tally for key, tally in report.tallies.items() if key[1] == "forward"]
    if not report.failures and not any(tally.decisive for tally in forward):
        cause = f"found no input at which the value of `{subject.name}` is a well-determined number"
        hint = "say where it is defined, as in `samples: {ranges: {x: [2, 3]}}`"
        message = str(error(subject.definition.forward.key, cause, hint))
        report.failures.append(Failure("samples", message))
    return report
