"""torchtd's environments and policies in Gymnasium. `FiniteMDP.from_gymnasium` goes the other way."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from torchtd.gym.adapters import Env as Env
    from torchtd.gym.adapters import VectorEnv as VectorEnv
    from torchtd.gym.policy_function import policy as policy

# Gymnasium is optional, so it loads on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"adapters": ["Env", "VectorEnv"], "policy_function": ["policy"]}
)
