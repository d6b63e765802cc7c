"""The array form against eager torch: on operators, on random programs and modules, and through td.train."""

import dataclasses
import functools
import math
import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchtd as td
from tests.engines.test_lowering import AWKWARD, EXACT, ROUNDED
from torchtd.engines.fused import engine as fused
from torchtd.engines.fused.arrays import nest
from torchtd.engines.fused.arrays.loops import Loop
from torchtd.engines.fused.cpu import engine as cpu
from torchtd.engines.fused.cpu import forms
from torchtd.engines.fused.llvm.compiler import Registers
from torchtd.engines.fused.recent import Recent
from torchtd.errors import CannotFuse, OutOfRange
from torchtd.ops.primitives import repeat, when
from torchtd.ops.state import State

SEEDS = range(int(os.environ.get("TORCHTD_TEST_SEEDS", 6)))  # raise it for a longer search
POLE = td.envs.CartPole()


class Once:
    """One step of `function(x, y, i, j)`, on reals x and y and whole numbers i and j, all [lane, *shape].

    They are part of the state, so the function may change them.
    """

    def __init__(self, function, shape, dtype, awkward, learners, envs):
        self.state, self.function = State(learners, envs, dtype, torch.device("cpu")), function
        rng, shape = torch.Generator().manual_seed(learners), (2, self.state.lanes, *shape)
        reals, wholes = torch.randn(shape, generator=rng, dtype=dtype) * 3, torch.randint(-20, 20, shape, generator=rng)
        if awkward:
            odd = AWKWARD[torch.randint(len(AWKWARD), shape, generator=rng)]
            reals = torch.where(torch.rand(shape, generator=rng) < 0.03 + 2 / reals[0, 0].numel(), odd, reals)
        self.inputs = [self.state.adopt(tensor) for tensor in (*reals, *wholes)]
        self.outputs = [self.state.adopt(torch.zeros_like(x)) for x in function(*(x.clone() for x in self.inputs))]
        self.running = self.state.constant(True, torch.bool)

    def step(self):
        for output, value in zip(self.outputs, self.function(*self.inputs), strict=True):
            output.copy_(value)
        self.running.fill_(False)

    def finish(self):
        pass


@pytest.fixture
def unchecked(monkeypatch):
    """So that a wrong kernel fails in the test's own comparison, which says where."""
    monkeypatch.setattr(fused, "CHECKED_STEPS", 0)


def check(function, shape, envs=1, dtype=torch.float64, awkward=False, tolerance=1e-9):
    make = functools.partial(Once, function, shape, dtype, awkward)
    ours, theirs, engine = make(3, envs), make(3, envs), cpu.ArrayEngine(make, envs)
    engine.run(ours, lambda: None)
    theirs.step()
    for number, (got, wanted) in enumerate(zip(ours.state.slots, theirs.state.slots, strict=True)):
        options = {"rtol": tolerance, "atol": tolerance, "equal_nan": True}
        assert_close(got.tensor, wanted.tensor, msg=lambda text, n=number: f"slot {n}: {text}", **options)
    return engine.program


def together(functions):
    return lambda *inputs: [result for function in functions for result in function(*(x.clone() for x in inputs))]


@pytest.mark.parametrize(("table", "tolerance"), [(EXACT, 0), (ROUNDED, 1e-4)], ids=["exact", "rounded"])
def test_the_operators_of_the_lane_form(table, tolerance, unchecked):
    check(together(table.values()), [6], 3, torch.float32, awkward=not tolerance, tolerance=tolerance)


def test_reductions_and_scans_of_long_axes(unchecked):
    def exact(x, y, i, j):
        extremes = [x.amax(1), x.amin((1, 2)), x.argmax(2), *i.min(1), *x.max(2, keepdim=True), i.byte().amax(2)]
        return [*extremes, (i > 18).any(1), (i < 19).all(2), i.sum(1), i.cumsum(2), i.flatten(1).argmin(1)]

    def rounded(x, y, i, j):
        scans = [x.cumsum(1), x.tanh().cumprod(2), x.softmax(1), x.log_softmax(2)]
        return [*scans, x.mean(2), x.norm(dim=(1, 2)), x.var(1), x.std(2), x.prod(1), x.logsumexp(2), (x * 0.7).erf()]

    check(exact, [9, 21], 2, awkward=True, tolerance=0)
    check(rounded, [9, 21], tolerance=1e-13)


def any_shape(rng, count):
    sizes = []
    while count > 1 and len(sizes) < 2:
        sizes.append(rng.choice([size for size in range(1, count + 1) if count % size == 0]))
        count //= sizes[-1]
    return [*map(int, sizes), int(count)]


def changed_in_part(rng, x, y):
    start, end = sorted(rng.choice(x.shape[1] + 1, 2, replace=False))
    x[:, start:end] += y[:, : end - start].clone()
    return x


def multiplied(rng, x, y):
    rows = int(rng.choice([size for size in range(1, x.shape[1] + 1) if x.shape[1] % size == 0]))
    a = x.reshape(len(x), rows, -1)
    b = y.reshape(len(x), -1, rows) if rng.integers(2) else y.reshape(len(x), rows, -1).mT
    return ((a @ b).tanh() @ (a if rng.integers(2) else b.mT)).flatten(1)


def less_its_sums(rng, x, y):
    shaped = x.reshape(len(x), *(shape := any_shape(rng, x.shape[1])))
    axes = [axis + 1 for axis in range(len(shape)) if rng.integers(2)] or [1]
    return (shaped - rng.choice([torch.mean, torch.amax])(shaped * y.reshape(shaped.shape), axes, True) / 4).flatten(1)


def permuted(rng, x, y):
    shape = any_shape(rng, x.shape[1])
    return x.reshape(len(x), *shape).permute(0, *(1 + rng.permutation(len(shape)))).flatten(1)


def places(rng, y):
    return (y.abs() * 7).long() % y.shape[1]


ARRAY_STEPS = [
    lambda rng, x, y: x * y.tanh() + 1,
    lambda rng, x, y: torch.where(y[:, :1] > 0.1, x, y),
    lambda rng, x, y: x.roll(int(rng.integers(x.shape[1])), 1) - y,
    lambda rng, x, y: torch.stack([x, y], 2).flatten(1)[:, int(rng.integers(x.shape[1])) :][:, : x.shape[1]],
    lambda rng, x, y: x.gather(1, places(rng, y)),
    lambda rng, x, y: x.scatter_add(1, places(rng, y), torch.cat([y[:, 3:], x[:, :3]], 1)),
    lambda rng, x, y: x.clone(),
    lambda rng, x, y: x.copy_(y.clone()),
    lambda rng, x, y: x.mul_(0.5).add_(permuted(rng, x, y).clone()),
    lambda rng, x, y: x.sub_(y.sin()),
    *[changed_in_part, multiplied, less_its_sums, permuted] * 2,
]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_array_programs(seed, unchecked):
    """Views, reshapes and products of the state, which is changed in place among them, in branches and in loops."""

    def program(x, y, i, j):
        rng = np.random.default_rng(seed)

        def extend(arrays, count, changes):
            for _ in range(count):
                first, second = (arrays[place] for place in rng.integers(len(arrays), size=2))
                arrays.append(rng.choice(ARRAY_STEPS)(rng, first if changes else first.clone(), second))
            return arrays

        arrays = extend([x, y], 7, changes=True)
        inner = int(rng.integers(1000))

        def block(mask):
            nonlocal rng
            outer, rng = rng, np.random.default_rng(inner)  # the same in every round
            x.copy_(torch.where(mask[:, None], extend(list(arrays), 3, changes=False)[-1].sin(), x))
            rng = outer

        when(i[:, 0] > 0, block)
        repeat(j[:, 0] % 3, lambda number, going: block(going))
        return extend(arrays, 3, changes=True)[-5:]

    check(program, [[60], [144], [34], [384], [8], [210]][seed % 6], envs=[1, 1, 3, 1, 17][seed % 5], tolerance=1e-7)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


ACTIVATIONS = [
    *(nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.ELU, nn.SELU, nn.CELU, nn.Softplus, nn.Mish),
    *(nn.Hardtanh, nn.ReLU6, nn.Softsign, nn.Hardswish, nn.PReLU),
    *(lambda: nn.GELU("tanh"), lambda: nn.LeakyReLU(0.2, inplace=True)),
    *(lambda: nn.ReLU(inplace=True), lambda: nn.Softmax(-1), lambda: nn.LogSoftmax(-1), nn.Dropout),
]


def random_module(seed):
    """It takes [sample, 3, 7, 6]."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def size(*sizes):
        return int(rng.choice(sizes))

    layers, shape = [], (3, 7, 6)
    for _ in range(seed % 3):
        groups, kernel = shape[0] if rng.integers(4) == 0 else 1, (size(1, 2, 3), size(2, 3))
        options = {"stride": size(1, 2), "padding": size(1, 2), "dilation": size(1, 2), "groups": groups}
        layers += [nn.Conv2d(shape[0], groups * size(2, 5), kernel, **options), rng.choice(ACTIVATIONS)()]
        layers += [rng.choice([nn.Identity, lambda: nn.MaxPool2d(2, 1, 1), lambda: nn.AvgPool2d(3, 2, 1)])()]
        shape = nn.Sequential(*layers)(torch.zeros(1, 3, 7, 6)).shape[1:]
    layers, width = [*layers, nn.Flatten()], math.prod(shape)
    for _ in range(2):
        inputs, width = width, size(3, 16, 20, 33, 64)
        norm = rng.choice([nn.Identity, nn.LayerNorm, nn.RMSNorm, functools.partial(nn.LayerNorm, bias=False)])
        layers += [nn.Linear(inputs, width, bias=bool(rng.integers(2))), norm(width), rng.choice(ACTIVATIONS)()]
        if rng.integers(2):
            layers.append(Residual(nn.Linear(width, width), rng.choice(ACTIVATIONS)()))
    return nn.Sequential(*layers, nn.Linear(width, size(1, 2, 18))).double().eval()


def with_gradient(module, inputs_of):
    """A function for `check`: the module's outputs and gradient, at weights and inputs of each learner's own."""
    first = dict(module.named_parameters())

    def one(x, y):
        weights = {name: (part.detach() + 0.01 * y.ravel()[0]).requires_grad_() for name, part in first.items()}
        with torch.enable_grad():
            outputs = torch.func.functional_call(module, weights, inputs_of(x))
            slopes = torch.autograd.grad(outputs, list(weights.values()), outputs.detach().cos())
        return torch.cat([part.detach().ravel() for part in (outputs, *slopes)])

    return lambda x, y, i, j: [torch.stack([one(*pair) for pair in zip(x, y, strict=True)])]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_modules(seed, unchecked):
    check(with_gradient(random_module(seed), lambda x: x), [[1, 7, 1, 32][seed % 4], 3, 7, 6])


def test_every_activation(unchecked):
    layers = [layer for activation in ACTIVATIONS for layer in (nn.Linear(3, 3), activation())]
    branches = [Residual(*layers[start : start + 2]) for start in range(0, len(layers), 2)]
    check(with_gradient(nn.Sequential(*branches).double().eval(), lambda x: x), [5, 3])


def test_an_embedding(unchecked):
    module = nn.Sequential(nn.Embedding(11, 24, padding_idx=2), nn.Flatten(), nn.Linear(72, 2)).double()
    check(with_gradient(module, lambda x: (x.abs() * 5).long() % 11), [9, 3])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, y, i, j: [x.gather(1, i.abs())], "index"),
        (lambda x, y, i, j: [x.scatter_(1, i.abs(), y)], "index"),
        (lambda x, y, i, j: [j // (i - 50)], "divided by zero"),
    ],
)
def test_bad_values_raise_instead_of_crashing(function, cause):
    make = functools.partial(Once, function, [50], torch.float32, False)
    batch = make(3, 1)
    batch.inputs[2][-1, -1] = 50
    with pytest.raises(OutOfRange, match=cause):
        cpu.ArrayEngine(make, 1).run(batch, lambda: None)


def test_flat_weights_copies_and_dead_code_cost_no_pass_through_memory():
    def function(z, w, i, j):
        def hidden():
            return (w.clone().split([900, 100], 1)[0].view(-1, 30, 30) @ i[:, :30, None].double()).tanh()

        z.exp().sum(1)
        gradient = torch.cat([(hidden() @ hidden().mT).flatten(1), j[:, :100]], 1)
        z.copy_(torch.where(i[:, :1] > 0, z.clone() + gradient, z))
        w += 0.1 * z.clone()
        z.copy_(z.clone() * 0.9)
        return []

    plan = check(function, [1000])
    long = [loop for loop in plan.step if isinstance(loop, Loop) and math.prod(loop.extents) >= 900]
    assert [len(loop.outputs) for loop in long] == [1, 2]  # the product, and then z and w together


def test_a_value_that_is_kept_outside_the_state_across_rounds_is_refused():
    def function(x, y, i, j):
        total = x * 2
        repeat(i[:, 0] % 3, lambda number, going: total.add_(y))
        return [x]

    with pytest.raises(CannotFuse, match="not part of the state"):
        check(function, [200])


@dataclasses.dataclass(frozen=True)
class Painter(td.Environment):
    """Paints the cell that it is on, in a grid that is part of the state, and is paid for each new one."""

    n_actions, n_observations, gamma, max_episode_steps = 4, 900, 0.9, 70

    def reset(self, noise):
        return noise.integer(900, "start"), torch.zeros(len(noise), 30, 30, dtype=torch.bool)

    def step(self, state, action, noise):
        place, painted = state
        place = (place + torch.tensor([1, -1, 30, -30])[action]) % 900
        after = painted.flatten(1).scatter(1, place[:, None], True).view(painted.shape)
        return (place, after), (after & ~painted).sum((1, 2)).float(), after.sum((1, 2)) > 60

    def observation(self, state):
        return state[0]


def network():
    return nn.Sequential(nn.Linear(4, 40), nn.LayerNorm(40), nn.ReLU(), nn.Linear(40, 2))


RUNS = {
    "fourier": (POLE, td.Sarsa(1e-4, lam=0.9), {"features": td.Fourier(5)}),
    "shared traces": (POLE, td.QLearning(0.01, lam=0.8), {"features": td.Network(network), "envs": 5}),
    "a small shared network": (POLE, td.QLearning(1e-7), {"features": td.MLP((2,)), "envs": 2}),
    "a grid, and lists that grow": (Painter(), td.Sarsa(0.1, lam=0.99), {"envs": 2}),
    "a history that grows": (Painter(), td.MonteCarlo(0.1), {"policy": td.Uniform()}),
}


@pytest.mark.parametrize("name", RUNS)
def test_training_agrees_with_the_tensor_engine(name):
    env, rule, options = RUNS[name]
    ours, theirs = (
        td.train(env, rule, seeds=2, steps=80, dtype=torch.float64, engine=engine, **options)
        for engine in ("fused", "tensor")
    )
    assert ours.weights.any()
    assert_close(ours.weights, theirs.weights, rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(ours.curve_arrays["return"], theirs.curve_arrays["return"])


def test_a_learner_has_the_same_bits_alone_in_a_batch_across_a_resume_and_with_other_registers(tmp_path, monkeypatch):
    def train(seeds, steps=300, **options):
        rule, features = td.DQN(warmup=0, every=2, batch=20), td.MLP((24, 40))
        return td.train(POLE, rule, features=features, policy=td.EpsilonGreedy(), seeds=seeds, steps=steps, **options)

    batch = train(5)
    assert batch.engine == "fused"
    assert torch.equal(train([3]).weights[0], batch.weights[3])
    train(5, steps=170, out=tmp_path / "run")
    assert torch.equal(td.resume(tmp_path / "run", steps=300).weights, batch.weights)
    monkeypatch.setattr(nest, "registers", lambda: Registers(32, 64))
    monkeypatch.setattr(cpu, "_sources", Recent())
    assert torch.equal(train(5).weights, batch.weights)


@pytest.mark.parametrize(("order", "unused"), [(2, "ArrayEngine"), (20, "CpuEngine.load_kernel")])
def test_the_form_depends_on_the_width_of_the_step_alone(order, unused, monkeypatch):
    monkeypatch.setattr(f"{forms.__name__}.{unused}", None)
    for seeds in 1, 40:
        td.train(td.envs.MountainCar(), td.Sarsa(0.01), features=td.Fourier(order), seeds=seeds, steps=5)
