"""The fused engine's elementary functions against the C library's, in more digits where the platform has them."""

import ctypes
import math

import numpy as np
import pytest

from torchtd.engines.fused.llvm import libm
from torchtd.engines.fused.llvm.builder import Builder
from torchtd.engines.fused.llvm.compiler import MachineCode
from torchtd.engines.fused.llvm.types import (
    F32,
    F64,
    I64,
    PTR,
    Typed,
    constant,
    vector,
)

NUMPY_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "pow": "power"}
BINARY = ("atan2", "pow", "fmod", "hypot")
ULPS = {"fmod": 0, "pow": 1, "exp": 1.5, "log": 1.5, "sin": 3, "cos": 3}


def compiled(name, width, *arrays):
    code, element = Builder(), F32 if arrays[0].dtype == np.float32 else F64
    out, *inputs = pointers = [Typed(PTR, f"%p{place}") for place in range(1 + len(arrays))]
    with code.count(constant(I64, 0), constant(I64, len(arrays[0])), width) as (first, _):
        args = [code.load(vector(element, width), code.offset(element, pointer, first)) for pointer in inputs]
        code.store(libm.call(code, name, *args), code.offset(element, out, first))
    code.do("ret void")
    machine, result = MachineCode(code.function(f"void @f({', '.join(map(str, pointers))})")), np.zeros_like(arrays[0])
    machine.function("f", None, *[ctypes.c_void_p] * len(pointers))(*(array.ctypes.data for array in (result, *arrays)))
    return result


def reference(name):
    if name == "erf":  # numpy has none
        return np.vectorize(math.erf, otypes=[np.longdouble])
    return getattr(np, NUMPY_NAMES.get(name, name))


def arguments(dtype, binary):
    rng, info, count = np.random.default_rng(0), np.finfo(dtype), 8000
    special = [0, 0.5, 1, 2, 3, np.pi, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal, np.log(info.max)]
    special = np.array([*special, *-np.array(special)], dtype)
    hardest = 6381956970095103 * 2.0**797 if dtype == np.float64 else 16367173 * 2.0**72  # nearest a quarter turn
    groups = [
        np.frombuffer(rng.bytes(count * info.bits // 8), dtype),
        *(rng.uniform(-reach, reach, count) for reach in (1, 5, 120, 800)),
        rng.choice([-1, 1], count) * 2 ** rng.uniform(-30, 30, count),
        1 + rng.normal(0, 1e-3, count),
        np.arange(count) * (np.pi / 2),
        np.full(16, hardest),
    ]
    x = np.concatenate([group.astype(dtype) for group in groups])
    first, second = (grid.ravel() for grid in np.meshgrid(special, special))
    return [np.concatenate([x, first]), np.concatenate([rng.permutation(x), second])][: 1 + binary]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", libm.FUNCTIONS)
def test_within_a_few_units_in_the_last_place(name, dtype):
    with np.errstate(all="ignore"):
        inputs = [x * 1 for x in arguments(dtype, name in BINARY)]  # makes every NaN a quiet one
        exact = reference(name)(*(x.astype(np.longdouble) for x in inputs))
        rounded, result = exact.astype(dtype), compiled(name, 16, *inputs)
        finite, signed = np.isfinite(rounded), ~np.isnan(rounded)
        ulps = np.abs(result - exact)[finite] / np.spacing(np.abs(rounded[finite]))
    assert ulps.max() <= ULPS.get(name, 4)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(result[signed]), np.signbit(rounded[signed]))
    np.testing.assert_array_equal(compiled(name, 1, *inputs), result)
