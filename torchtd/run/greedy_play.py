"""Greedy returns by playing episodes, for tasks without a model. The engines play them as a run that learns nothing."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from torchtd.config.sweep import changed
from torchtd.memory.memory import Memory
from torchtd.memory.weights import Weights
from torchtd.ops.devices import plain_tensors
from torchtd.ops.state import Variable
from torchtd.policies import EpsilonGreedy
from torchtd.results.options import Options, Oversight
from torchtd.results.variant import GREEDY_HORIZON, Variant
from torchtd.rules import Rule, Transition
from torchtd.run.plan import Plan


@dataclasses.dataclass(frozen=True)
class _Watching(Rule):
    control: ClassVar[bool] = True

    def memory(self, new: Memory) -> dict[str, Any]:
        return {"finished": new.variable(0)}

    def update(self, t: Transition, values: Weights, finished: Variable) -> None:
        finished.set(1, t.terminated)


@plain_tensors
def played_returns(variant: Variant, episodes: int, engine: str) -> np.ndarray:
    """[mean return or share that finished, learner], over one episode in each of `episodes` environments."""
    weights, limit = variant.weights, variant.settings.max_episode_steps or GREEDY_HORIZON
    playing = {"rule": _Watching(), "policy": EpsilonGreedy(0), "init": 0.0, "max_episode_steps": limit}
    options = Options("episode", 1, episodes, "step", "return", 1, False, engine, weights.device, weights.dtype, None)
    plan = Plan(changed(variant.settings, playing), variant.grid, options, Oversight(), saved=False)
    found = np.empty((2, variant.grid.size))
    for part in plan.parts(()):
        batch = plan.trainers[0].batch(part.learners, {"weights": weights[part.rows]})
        batch.advance(1, lambda: None)
        finished = batch.learners.kept["finished"]
        assert isinstance(finished, Variable)
        found[0, part.rows] = batch.learners.curves.values(slice(1))["return"][:, 0].numpy()
        found[1, part.rows] = finished.get().view(-1, episodes).cpu().numpy().mean(1)
    return found
