"""The tree of settings, and components that wait for their variants."""

import dataclasses
import gc
import weakref

import pytest
import torch

import torchtd as td
from torchtd.config.component import map_tree, replace_settings, sweeps_in
from torchtd.schedules import scheduled


class Doubles:
    """A mixin that is no component."""

    def __post_init__(self):
        super().__post_init__()
        vars(self)["double"] = 2 * self.size


@dataclasses.dataclass(frozen=True)
class Sized(td.QLearning):
    size: int = 1


@dataclasses.dataclass(frozen=True)
class Squares(Sized):
    def __post_init__(self):
        super().__post_init__()
        vars(self)["square"] = self.size**2


@dataclasses.dataclass(frozen=True)
class Mixed(Doubles, Sized):
    pass


@dataclasses.dataclass(frozen=True, repr=False)
class Both(Mixed, Squares):
    def __repr__(self):
        return f"Both({self.double}, {self.square})"


@dataclasses.dataclass(frozen=True)
class Blend(td.Policy):
    parts: tuple = ()


def test_every_post_init_waits_for_the_variants_and_then_runs():
    rule = Both(size=td.Sweep([2, 3]))
    assert "size=Sweep([2, 3])" in repr(rule)
    result = td.train(td.envs.CliffWalking(), rule, steps=1, engine="tensor")
    assert [repr(result.arguments(size=size)["rule"]) for size in (2, 3)] == ["Both(4, 4)", "Both(6, 9)"]


def test_a_deferred_component_checks_its_fields_in_each_variant():
    rule = Mixed(alpha=-1, size=td.Sweep([2, 3]))
    with pytest.raises(td.SettingError, match="alpha must be at least 0"):
        td.train(td.envs.CliffWalking(), rule, steps=1)


def test_a_map_reaches_through_sweeps_and_tuples_and_leaves_the_original():
    policy = td.Sweep({"a": Blend((td.Uniform(), td.Softmax(2))), "b": td.Softmax(3)})
    paths = map_tree(policy, td.Softmax, lambda part, place: place.path)
    assert paths == td.Sweep({"a": Blend((td.Uniform(), ("parts", 1))), "b": ()})
    assert policy.values[0].parts[1] == td.Softmax(2)


def test_a_sweep_in_a_tuple_of_components_becomes_a_tensor():
    policy = Blend((td.EpsilonGreedy(td.Sweep([0.1, 0.5])), td.Softmax(2)))
    assert [(path, splits) for path, _, splits in sweeps_in(policy)] == [(("parts", 0, "epsilon"), False)]
    bound = replace_settings(policy, lambda path, value, real: path)
    assert [bound.parts[0].epsilon, bound.parts[1].temperature] == [
        ("parts", 0, "epsilon"),
        ("parts", 1, "temperature"),
    ]


def test_binding_keeps_nothing_alive():
    def column(path, value, real):
        return value

    alive = weakref.ref(column)
    gc.disable()
    try:
        replace_settings(td.Retrace(), column)
        del column
        assert alive() is None
    finally:
        gc.enable()


def test_schedules_are_read_at_any_depth_and_a_plain_component_is_not_copied():
    now, plain = torch.tensor([1.0]), td.Sarsa()
    target = td.EpsilonGreedy(td.InverseDecay(episodes=1))
    rule = scheduled(td.Retrace(td.LinearDecay(1, 0, steps=4), target=target), now, now)
    assert (rule.alpha.item(), rule.target.epsilon.item()) == (0.75, 0.5)
    assert scheduled(plain, now, now) is plain
