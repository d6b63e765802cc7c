"""Checks that a user's own classes keep their side of the protocols."""

from torchtd.testing.contract import BrokenContract
from torchtd.testing.envs import check_env
from torchtd.testing.rules import check_rule

__all__ = ["BrokenContract", "check_env", "check_rule"]
