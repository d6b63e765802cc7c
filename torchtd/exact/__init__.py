"""Ground truth: exact values from an environment's transition tables."""

from torchtd.exact.values import Solution, evaluate, solve

__all__ = ["Solution", "evaluate", "solve"]
