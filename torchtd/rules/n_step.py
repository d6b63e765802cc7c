"""n-step rules. Sutton & Barto (2018), sections 7.1 and 7.2."""

import dataclasses
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchtd.history import History
from torchtd.memory import Memory, Repeat
from torchtd.rules.base import Rule, Transition, largest_count
from torchtd.settings import Setting, setting
from torchtd.state import Variable
from torchtd.weights import Weights

MAX_N = 1_000_000


@dataclasses.dataclass(frozen=True)
class NStepTD(Rule):
    """Moves each value towards the next n rewards and the value that follows them, as soon as those are known."""

    n: Setting = setting(4, low=1, help="rewards before the bootstrap")

    def __post_init__(self) -> None:
        super().__post_init__()
        largest_count("n", self.n, MAX_N, low=1)

    def memory(self, new: Memory) -> dict[str, Any]:
        most = largest_count("n", self.n, MAX_N, low=1)
        return {"past": new.history(most), "total": new.variable(), "repeat": new.loop(), "flush": new.loop(most, True)}

    def update(
        self, t: Transition, values: Weights, past: History, total: Variable, repeat: Repeat, flush: Repeat
    ) -> None:
        def learn(age: Tensor, where: Tensor | None = None) -> None:
            total.set(t.reward + t.discount * values.read(t.next_obs, t.next_action))
            earlier = age if where is None else torch.where(where, age, 0)
            repeat(earlier, lambda number: total.set(past[number + 1].reward + self.gamma * total.get()))
            obs, action, _ = past[age]
            values.add(obs, action, by=self.alpha * (total.get() - values.read(obs, action)), where=where)

        past.append(t.obs, t.action, t.reward)
        oldest = self.n.int() - 1
        learn(oldest, where=past.length > oldest)
        left = torch.minimum(past.length, oldest)
        flush(torch.where(t.done, left, 0), lambda number: learn(left - 1 - number))


@dataclasses.dataclass(frozen=True)
class NStepSarsa(NStepTD):
    """The same for action values."""

    control: ClassVar[bool] = True
    on_policy: ClassVar[bool] = True
