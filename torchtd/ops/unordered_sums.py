"""Sums of real numbers that are the same in any order, for devices whose threads add in no fixed order.

An entry's unit is the power of two just below its largest term. Each term is written in whole numbers (limbs) of LIMB
bits below that unit, which add exactly. A sum with a term that is not finite is NaN.
"""

import torch
from torch import Tensor

LIMB = 30  # leaves room in 64 bits for 2**31 terms
# The integer type of the same size, the bits of the exponent, and those of the smallest normal number
LAYOUTS = {torch.float32: (torch.int32, 0xFF << 23, 1 << 23), torch.float64: (torch.int64, 0x7FF << 52, 1 << 52)}


def limbs(dtype: torch.dtype) -> int:
    return dtype.itemsize // 4


def words(dtype: torch.dtype) -> int:
    """The integers that an entry needs while it is summed: its unit and its limbs."""
    return 1 + limbs(dtype)


def accumulate(target: Tensor, index: Tensor, amount: Tensor) -> None:
    """`target.scatter_add_(1, index, amount)`, in a time that does not grow with `target`."""

    def combined(terms: Tensor, how: str) -> Tensor:
        table = torch.empty_like(target, dtype=terms.dtype).scatter_(1, index, 0)
        return table.scatter_reduce_(1, index, terms, how).gather(1, index)

    whole, exponent, smallest = LAYOUTS[target.dtype]
    unit = combined((amount.view(whole) & exponent).clamp(min=smallest), "amax").view(target.dtype)
    rest, total = (amount / unit).nan_to_num(0), torch.zeros_like(amount)
    for limb in range(1, limbs(target.dtype) + 1):
        rest = rest * 2.0**LIMB
        digits = rest.round()
        rest = rest - digits
        total = total + combined(digits.long(), "sum").to(target.dtype) * 2.0 ** (-LIMB * limb)
    target.scatter_(1, index, target.gather(1, index) + total * unit)
