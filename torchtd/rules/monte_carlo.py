import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchtd.entries import Entries
from torchtd.errors import SettingError
from torchtd.memory import Memory, Totals
from torchtd.primitives import when
from torchtd.rules.base import Rule, Transition
from torchtd.settings import Setting, choice, setting
from torchtd.weights import Weights, zeroed


@dataclasses.dataclass(frozen=True)
class MonteCarlo(Rule):
    """Monte Carlo: moves each value towards the return that followed it. Sutton & Barto (2018), chapter 5.

    It needs no episode buffer. An episode's updates to one entry add up to `returns - share * value`, so each entry
    keeps `share`, the part of its old value that the episode replaces; `returns`, its weighted returns so far; and
    `credit`, the weight that the next reward has in those.
    """

    on_policy: ClassVar[bool] = True

    alpha: Setting = setting(None, low=0, help="step size (default: the sample average)")
    visits: str = choice("every", "first", help="which of an episode's visits count")
    learn: str = choice("auto", "v", "q", help="state or action values (auto: q unless the policy is fixed)")

    def learns_actions(self, has_actions: bool, fixed_policy: bool) -> bool:
        return self.learn == "q" or (self.learn == "auto" and has_actions and not fixed_policy)

    def memory(self, new: Memory) -> dict[str, Any]:
        if not new.tabular:
            raise SettingError("MonteCarlo needs features=Table(); with other features, use TD(lam=1)")
        # A running mean in float32 would drift once its steps fell below the resolution, so the sums are kept.
        sums = (new.totals(whole=False), new.totals(whole=True)) if self.alpha is None else ()
        return {"episode": new.entries(3), "sums": sums}

    def update(self, t: Transition, values: Weights, episode: Entries, sums: Sequence[Totals]) -> None:
        alpha = values.column(1.0 if self.alpha is None else self.alpha)
        one_by_one = self.alpha is not None and values.update == "step"

        def visit(credit: Tensor, returns: Tensor, share: Tensor) -> Sequence[Tensor]:
            # Updates run from the last visit to the first, so the earlier visits scale down this one's.
            weight = alpha * (1 - share) if one_by_one else alpha
            if self.visits == "first":
                weight = torch.where(share != 0, 0, weight)
            return credit + weight, returns, share + weight

        def collect(index: Tensor, live: Tensor, credit: Tensor, returns: Tensor, share: Tensor) -> Sequence[Tensor]:
            later = credit * self.gamma[:, None]
            negligible = later.abs() < torch.finfo(later.dtype).tiny  # subnormal numbers are slow
            return torch.where(negligible, 0, later), torch.where(live, returns + credit * gain, returns), share

        def increment(index: Tensor, credit: Tensor, returns: Tensor, share: Tensor) -> tuple[Tensor, float]:
            if not sums:
                return returns - share * values.at(index), 1.0
            return (sums[0].at(index) / sums[1].at(index) - values.at(index)).to(returns.dtype), 1.0

        def count(index: Tensor, live: Tensor, credit: Tensor, returns: Tensor, share: Tensor) -> Sequence[Tensor]:
            for total, amount in zip(sums, (returns, share), strict=True):
                total.add(index, amount, live)
            return credit, returns, share

        def finish(done: Tensor) -> None:
            if sums:
                episode.each(count, done)
            values.add_each(episode, increment, zeroed, done)

        rest = torch.where(t.truncated, t.discount * values.read(t.next_obs, t.next_action), 0)
        gain = (t.reward + rest)[:, None]
        episode.visit(values.index(t.obs, t.action)[:, 0], visit)
        episode.each(collect)
        when(t.done, finish)
