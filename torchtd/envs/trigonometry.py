"""Sine and cosine of small angles as polynomials, which vectorise and give the same bits on every engine."""

import math

import torch
from torch import Tensor


def sine(angle: Tensor, reach: float) -> Tensor:
    """Accurate to the dtype's rounding where |angle| <= reach, for a reach of up to about 2."""
    return angle * _series(angle, reach, 1)


def cosine(angle: Tensor, reach: float) -> Tensor:
    return _series(angle, reach, 0)


def _series(angle: Tensor, reach: float, first: int) -> Tensor:
    """1 / first! - angle**2 / (first + 2)! + ..., until a term is lost in rounding."""
    last = first + 2
    while reach ** (last + 2 - first) / math.factorial(last + 2) > torch.finfo(angle.dtype).eps / 4:
        last += 2
    square = angle * angle
    *lower, top = [(-1) ** (power // 2) / math.factorial(power) for power in range(first, last + 1, 2)]
    total = square * top + lower.pop()
    for coefficient in reversed(lower):
        total = total * square + coefficient
    return total
