"""The program's arithmetic as LLVM instructions. None has a fast-math flag, so LLVM neither reorders nor fuses them."""

from collections.abc import Sequence

import torch

from torchtd.engines.fused.llvm import libm
from torchtd.engines.fused.llvm.builder import Builder, Typed, constant, element_type

INTRINSICS = ("sqrt", "fabs", "floor", "ceil", "trunc", "roundeven")

# For real numbers, signed whole numbers and unsigned ones
BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "udiv": ("", "udiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "unordered": ("fcmp uno", "", ""),
}


def literal(dtype: torch.dtype, bits: int, width: int) -> Typed:
    return constant(element_type(dtype), f"0x{bits:016X}" if dtype.is_floating_point else bits, width)


def arithmetic(code: Builder, kind: str, dtype: torch.dtype, operand: torch.dtype, args: Sequence[Typed]) -> Typed:
    """One operation that gives `dtype`, and whose first argument is an `operand`."""
    if kind == "cast":
        return _cast(code, args[0], operand, dtype)
    if kind == "select":
        return code.select(*args)
    if kind == "rarely":
        return code.rarely(*args)
    if kind == "shortcut":
        return code.shortcut(*args)
    if kind == "neg":
        return code.let(args[0].type, f"fneg {args[0]}")
    if kind in libm.FUNCTIONS:
        return libm.call(code, kind, *args)
    if kind in INTRINSICS:
        return code.intrinsic(kind, *args)
    return code.binary(BINARY[kind][0 if operand.is_floating_point else 1 if operand.is_signed else 2], *args)


def _cast(code: Builder, value: Typed, source: torch.dtype, target: torch.dtype) -> Typed:
    element, grows = element_type(target), source == torch.bool or target.itemsize > source.itemsize
    if source.is_floating_point and target.is_floating_point:
        return code.convert("fpext" if grows else "fptrunc", value, element)
    if source.is_floating_point:
        whole = code.convert("fptosi", value, "i64" if target == torch.int64 else "i32")
        # NaN and overflow give "poison", which would let LLVM drop the index checks
        return code.convert("trunc", code.let(whole.type, f"freeze {whole}"), element)
    if target.is_floating_point:
        return code.convert("sitofp" if source.is_signed else "uitofp", value, element)
    return code.convert("trunc" if not grows else "sext" if source.is_signed else "zext", value, element)
