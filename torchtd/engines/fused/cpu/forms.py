"""Chooses between the lane form and the array form.

The two round their sums differently. So the choice depends on the step alone, and never on the number of learners or
of threads.
"""

from torchtd.engines.base import Engine, Miniature
from torchtd.engines.fused.cpu.engine import ArrayEngine, CpuEngine
from torchtd.engines.fused.record.recorder import TooWide
from torchtd.engines.purity import Impure
from torchtd.errors import CannotFuse

WIDEST_IN_LANES = 128  # elements that one operator gives for one environment


def cpu_engine(miniature: Miniature, learners: int, envs: int) -> Engine:
    """Where the form that suits the step's size cannot take it, the other may. The first refusal is reported."""
    try:
        return CpuEngine(miniature, learners, envs, WIDEST_IN_LANES)
    except TooWide:
        forms = [lambda: ArrayEngine(miniature, envs), lambda: CpuEngine(miniature, learners, envs)]
        refusals = []
    except Impure:
        raise
    except CannotFuse as refusal:
        forms, refusals = [lambda: ArrayEngine(miniature, envs)], [refusal]
    for form in forms:
        try:
            return form()
        except CannotFuse as refusal:
            refusals.append(refusal)
    raise refusals[0]
