"""Ground truth: exact values from an environment's transition tables."""

from torchtd.exact.values import Solution, evaluate, optimum, solve

__all__ = ["Solution", "evaluate", "optimum", "solve"]
