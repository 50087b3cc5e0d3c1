"""Chooses between the ways of scheduling a program on a GPU, by the traffic of each."""

from collections.abc import Callable, Collection

from opgen.ir.evaluate import Evaluator
from opgen.ir.sizes import example
from opgen.plan import traffic
from opgen.plan.cuda_launch import prepare
from opgen.plan.cuda_teams import NoRoom
from opgen.plan.launch import Launch
from opgen.plan.machines import GpuModel
from opgen.plan.row_values import compute_at_home
from opgen.plan.schedule import Kernel
from opgen.plan.terms import Buffer, volume

Schedule = tuple[list[Kernel], list[Launch]]


def _cost(schedule: Schedule) -> float:
    _, launches = schedule
    slowed = (GpuModel.CROWDED - 1) * traffic.total([each for each in launches if each.crowded])
    return traffic.total(launches) + slowed + GpuModel.LAUNCH_BYTES * len(launches)


def cheapest(
    schedule: Callable[[GpuModel], list[Kernel]],
    evaluate: Evaluator,
    real: str,
    own: Collection[Buffer | None],
) -> Schedule:
    """The plainest comes first, and wins a tie. `own` are the arguments and results."""
    found: list[Schedule] = []
    for tiles in (False, True):
        for partials in (True, False):
            kernels = compute_at_home(schedule(GpuModel(partials, tiles)), real)
            try:
                launches = [prepare(kernel, evaluate, real) for kernel in kernels]
            except NoRoom:
                continue
            found.append((kernels, launches))
            # With few rows, as in decoding, the time goes into launches and not into bytes.
            alone = len(launches) == 1 and example(launches[0].tasks) < GpuModel.MANY_ROWS
            if alone or traffic.ratio(launches, own) <= GpuModel.GOOD_TRAFFIC:
                return min(found, key=_cost)
            if not any(kernel.blocks for kernel in kernels):
                break
        if all(example(volume(kernel.over)) <= GpuModel.COLUMN for kernel in kernels):
            break
    return min(found, key=_cost)
