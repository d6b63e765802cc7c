"""LLVM's types, and values that have them. Each type exists once, so types compare by identity."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Type:
    def __init__(self, text: str, mangled: str, size: int, element: "Type | None" = None, width: int = 1) -> None:
        self.text = text
        self.mangled = mangled  # how it is spelt in the name of an intrinsic
        self.size = size  # bytes
        self.element, self.width = element or self, width

    def __str__(self) -> str:
        return self.text


@functools.cache
def integer(bits: int) -> Type:
    return Type(f"i{bits}", f"i{bits}", -(-bits // 8))


@functools.cache
def vector(element: Type, width: int) -> Type:
    if width == 1:
        return element
    return Type(f"<{width} x {element}>", f"v{width}{element.mangled}", width * element.size, element, width)


I1, I8, I32, I64 = integer(1), integer(8), integer(32), integer(64)
F32, F64 = Type("float", "f32", 4), Type("double", "f64", 8)
PTR, VOID = Type("ptr", "p0", 8), Type("void", "", 0)


def element_type(dtype: torch.dtype) -> Type:
    if dtype.is_floating_point:
        return F32 if dtype == torch.float32 else F64
    return I1 if dtype == torch.bool else integer(8 * dtype.itemsize)


def stored_type(dtype: torch.dtype) -> Type:
    return I8 if dtype == torch.bool else element_type(dtype)


class Typed(NamedTuple):
    """A register or a constant."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"

    @property
    def element(self) -> Type:
        return self.type.element

    @property
    def width(self) -> int:
        return self.type.width


def constant(element: Type, number: int | str, width: int = 1) -> Typed:
    return Typed(vector(element, width), str(number) if width == 1 else f"splat ({element} {number})")


def numbers(values: Sequence[int]) -> Typed:
    return Typed(vector(I32, len(values)), f"<{', '.join(f'i32 {value}' for value in values)}>")
