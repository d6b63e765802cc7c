"""Rules that learn from scaled rewards."""

import dataclasses
from typing import Any

from torchtd.config.component import setting
from torchtd.config.sweep import Setting
from torchtd.rules.base import Rule


def reward_scale_field(default: float | str) -> Any:
    help = "a factor on the rewards, or 'running' to divide them by the spread of their discounted sum"
    return setting(default, low=0, words=("running",), help=help, kw_only=True)


@dataclasses.dataclass(frozen=True)
class RewardScaled(Rule):
    """A rule whose `update` sees scaled rewards, so that its values are in those units. Curves are not scaled."""

    reward_scale: Setting = reward_scale_field(1.0)
