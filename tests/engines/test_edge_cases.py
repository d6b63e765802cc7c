"""The fused engine against eager torch where answers are exact: whole numbers, signed zeros, infinities and NaN."""

import functools
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import torchtd as td
from tests.engines.test_lowering import Once
from torchtd.engines.fused.cpu.engine import CpuEngine
from torchtd.ops.state import State

REALS = [torch.float32, torch.float64]
WHOLES = [torch.uint8, torch.int8, torch.int32, torch.int64]


class Rows(Once):
    """One step of `function(*columns)`, with a lane for each row."""

    def __init__(self, function, columns, lanes, envs=1):
        self.state, self.function = State(lanes, 1, torch.float32, torch.device("cpu")), function
        self.inputs = [self.state.adopt(column[:lanes]) for column in columns]
        self.expected = function(*(tensor.clone() for tensor in self.inputs))
        self.outputs = [self.state.adopt(torch.zeros_like(tensor)) for tensor in self.expected]
        self.running = self.state.constant(True, torch.bool)


def fused_and_eager(function, *columns):
    lanes = len(columns[0])
    batch = Rows(function, columns, lanes)
    CpuEngine(functools.partial(Rows, function, columns), lanes, 1).run(batch, lambda: None)
    return batch.outputs, batch.expected


def assert_same(outputs, expected, signed_zeros=True):
    for number, (ours, theirs) in enumerate(zip(outputs, expected, strict=True)):
        assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, msg=lambda text, n=number: f"output {n}: {text}")
        if signed_zeros:
            assert torch.equal(ours[ours == 0].signbit(), theirs[ours == 0].signbit()), f"output {number}"


def edges(dtype):
    """Awkward values of a dtype, and a few random ones."""
    rng = torch.Generator().manual_seed(0)
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        sizes = [1, 0, 0.1, 0.5, 1.5, 2, 2.5, 3, 7, 255.5, 2**24 + 1, 3e9 + 5, info.max, info.tiny, math.inf]
        sizes = torch.cat([torch.tensor(sizes, dtype=dtype), 9 * torch.rand(6, generator=rng, dtype=dtype)])
        return torch.cat([sizes, -sizes, sizes.new_full([1], math.nan)])
    info = torch.iinfo(dtype)
    sizes = [1, 0, 2, 3, 7, 8, 31, 32, 63, 64, 2**24 + 1, 2**31, 2**53 + 1, info.max]
    numbers = [number for size in sizes for number in (size, -size) if info.min <= number <= info.max]
    drawn = torch.randint(info.min, info.max, [6], generator=rng, dtype=dtype)
    return torch.cat([torch.tensor([*numbers, info.min], dtype=dtype), drawn])


def pairs(first, second):
    return first.repeat_interleave(len(second)), second.repeat(len(first))


def beside(*columns):
    return torch.stack(columns, 1)


def like(x, dtype):
    return torch.empty(len(x), dtype=dtype)


@pytest.mark.parametrize("dtype", WHOLES)
def test_whole_numbers(dtype):
    def operators(x, y):
        safe = y.masked_fill((y == 0) | (y == -1), 3)  # torch raises at one, and may trap at the other
        return [
            *(x + y, x - y, x * y, -x, x.abs(), x.sign(), x**3, x / y),
            *(x // safe, x % safe, x.fmod(safe), x.div(safe, rounding_mode="trunc")),
            *(x // 3, x % 3, (x & 127) // 5, (x & 127).long() // -5, (x & 127).long() % -5),
            *(x << y, x >> y, 1 << x, x >> 70, x < y, x > 2.5, x.clamp(y, y.new_full([], 5)), x.clamp(0.5, 2.5)),
            *(x.to(other) for other in (torch.bool, *WHOLES, *REALS)),
            *(beside(x, y, x).argmax(1), beside(y, x).amin(1), beside(x, y).sum(1), beside(x, y).prod(1)),
            *(torch.mul(x, y, out=like(x, torch.float64)), torch.div(x, y, out=like(x, torch.float64))),
            x.clone().clamp_(max=y.long() - 3),
            *(x.log1p().isfinite(), beside(x, y).logsumexp(1).isfinite()),
        ]

    assert_same(*fused_and_eager(operators, *pairs(edges(dtype), edges(dtype))))


@pytest.mark.parametrize("dtype", REALS)
def test_real_numbers(dtype):
    def operators(x, y):
        y = y.masked_fill((x / y).abs() > 1e30, 1e30)  # torch's vectorised fmod gives up on larger quotients
        held = x.nan_to_num().clamp(-4e9, 4e9)  # a cast beyond int64 is undefined
        return [
            *(x / y, x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x // -2),
            *(x.floor(), x.ceil(), x.round(), x.trunc(), x.frac(), x.abs(), x**2, x**-1, x**-2),
            *(held.long(), held.abs().byte(), held.clamp(-1e9, 1e9).int(), x.bool(), x.float()),
            *(x.nan_to_num(math.inf, 1, 2), torch.isin(x, 0.1), x > 0.1, x[:, None].norm(dim=1).isinf()),
            *(torch.lt(x, y, out=like(x, torch.int8)), torch.add(x, y, out=like(x, torch.float32))),
            *(beside(x, y, x).argmax(1), beside(y, x, y).argmin(1), beside(x, y).max(1).indices),
        ]

    def either_zero(x, y):
        """torch's own choice between 0.0 and -0.0 depends on the processor and the batch."""
        return [
            *(x.maximum(y), x.minimum(y), beside(x, y).amax(1), x.relu(), x.sign()),
            *(x.clamp(y), x.clamp(max=y), x.clamp(2, 1), x.clamp(math.nan, 1)),
            torch.addmm(x[:, None], y[:, None], y.new_ones(1, 1), beta=0),
        ]

    columns = pairs(edges(dtype), edges(dtype))
    assert_same(*fused_and_eager(operators, *columns))
    assert_same(*fused_and_eager(either_zero, *columns), signed_zeros=False)


@pytest.mark.parametrize("dtype", REALS)
def test_logarithms_and_powers_at_every_power_of_two_and_ten(dtype):
    info = torch.finfo(dtype)
    twos = range(round(math.log2(info.tiny * info.eps)), round(math.log2(info.max)))
    tens = range(math.ceil(math.log10(info.tiny)), math.ceil(math.log10(info.max)))
    rows = [(two, 2.0**two, ten, float(f"1e{ten}")) for two, ten in zip(twos, itertools.cycle(tens))]
    two, power_of_two, ten, power_of_ten = torch.tensor(rows, dtype=dtype).T

    def functions(two, power_of_two, power_of_ten):
        below, above = power_of_ten * (1 - info.eps), power_of_ten * (1 + info.eps)
        exact = [power_of_two.log2(), two.exp2(), 2**two, power_of_ten.log10()]
        return [*exact, below.log10().floor(), above.log10().ceil()]

    ours, theirs = fused_and_eager(functions, two, power_of_two, power_of_ten)
    assert_same(ours[:4], [two, power_of_two, power_of_two, ten])
    far = ten.abs() > 4  # where the logarithm of a neighbour rounds to the whole number, with room to spare
    assert_same([ours[4][far], ours[5][far]], [theirs[4][far], theirs[5][far]])


@pytest.mark.parametrize("dtype", REALS)
def test_whole_powers_and_roots(dtype):
    most = 1 / torch.finfo(dtype).eps
    rows = [(base, n, base**n) for base in range(-12, 100) for n in range(24) if abs(base) ** n < most]
    base, n, power = torch.tensor(rows, dtype=dtype).T

    def functions(base, n):
        square, scale = base * base, (n * 4).exp2()
        roots = [square.sqrt(), (square * square) ** 0.25, square**1.5, (scale * 4).rsqrt()]
        return [base**n, *roots, (3 * base * scale).hypot(4 * base * scale), (square * base.abs()) ** (1 / 3)]

    ours, theirs = fused_and_eager(functions, base, n)
    size = base.abs()
    assert_same(ours[:3], [power, size, size], signed_zeros=False)
    assert_same(ours[3:6], [size * size * size, 0.5 / 4**n, 5 * size * 16**n])
    assert_close(ours[6], theirs[6], rtol=2 * torch.finfo(dtype).eps, atol=0)
    small = size <= 3  # 1 / 3 is rounded, so the roots of larger cubes are not whole in torch either
    assert torch.equal(ours[6][small], size[small])


@pytest.mark.parametrize("dtype", REALS)
def test_special_points_of_every_function(dtype):
    names = "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan tanh asin acos atan sigmoid"

    def functions(x, y):
        powers = [x**y, x**0.5, x**-0.5, x ** x.new_full([], 0.5)]
        return [*(getattr(x, name)() for name in names.split()), *powers, x.hypot(y), x.atan2(y)]

    sizes = torch.tensor([1, 0, 4, 1e30, math.pi / 2, math.pi, math.inf], dtype=dtype)
    points = torch.cat([sizes, -sizes, sizes.new_full([1], math.nan)])
    x, y = pairs(points, points)
    ours, theirs = fused_and_eager(functions, x, y)
    for output, expected in zip(ours, theirs, strict=True):
        assert_close(output, expected, rtol=4 * torch.finfo(dtype).eps, atol=0, equal_nan=True)
        exact = expected.isnan() | ((2 * expected == (2 * expected).round()) & (expected.abs() < 100))
        assert_same([output[exact]], [expected[exact]])
    compass = (x.abs() <= 1) & (y.abs() <= 1)
    angles = list(map(math.atan2, x[compass].tolist(), y[compass].tolist()))  # torch's depend on the batch
    assert_same([ours[-1][compass]], [x.new_tensor(angles)])


def test_an_environment_counts_digits_alike_on_both_engines(engine):
    class Digits(td.Environment):
        n_observations = 1

        def reset(self, noise):
            return noise.full(0)

        def observation(self, state):
            return state * 0

        def step(self, state, action, noise):
            state = state + 50
            return state, torch.where(state == 1000, state.double().log10().floor() + 1, 0), state == 1000

    assert td.train(Digits(), td.TD(), episodes=1, engine=engine).curves["return"].item() == 4
