import dataclasses
import hashlib
import itertools

import pytest
import torch
from scipy import stats

import torchtd as td
from tests.support.oracles import splitmix64
from torchtd.ops import noise


def test_the_generator_is_splitmix64():
    expected = list(itertools.islice(splitmix64(1234567), 50))
    assert expected[:2] == [6457827717110365317, 3203168211198807973]  # the test vector for this seed
    drawn = noise.mix(1234567 + torch.arange(1, 51) * noise.GOLDEN_GAMMA)
    assert [bits % 2**64 for bits in drawn.tolist()] == expected


def test_draws_have_their_distributions():
    source = td.Noise.from_seed(1, 100_000)
    assert stats.kstest(source.uniform(), "uniform").pvalue > 0.001
    assert stats.kstest(source.normal(), "norm").pvalue > 0.001
    assert stats.chisquare(source.integer(7).bincount()).pvalue > 0.001
    assert source.integer(7).unique().tolist() == list(range(7))


def test_seeds_environments_steps_and_purposes_are_independent():
    source = td.Noise.from_seed(0, 50_000)
    others = [td.Noise.from_seed(1, 50_000), source.after(), source.after(2**40), source.within("a")]
    draws = torch.stack(
        [source.uniform(), source.uniform().roll(1), source.uniform("a"), *(n.uniform() for n in others)]
    )
    assert (draws.corrcoef() - torch.eye(len(draws))).abs().max() < 0.02


def test_both_dtypes_draw_the_same_numbers():
    single, double = (td.Noise.from_seed(0, 1000, dtype).uniform() for dtype in (torch.float32, torch.float64))
    assert single.tolist() == pytest.approx(double.tolist(), abs=2**-24)


def test_unnamed_draws_are_independent_and_named_ones_repeat():
    source = td.Noise.from_seed(0, 50_000)
    draws = [source.uniform(), source.uniform(), source.integer(9), source.bits(9), source.normal(), source.normal()]
    draws += [source.branch(source.full(1)).uniform() for _ in range(2)]
    assert (torch.stack(draws).corrcoef() - torch.eye(len(draws))).abs().max() < 0.02
    assert torch.equal(source.uniform("a"), source.uniform("a"))


def test_the_first_unnamed_draw_is_the_stream_of_the_empty_purpose():
    source = td.Noise.from_seed(3, 1)
    offset = int.from_bytes(hashlib.blake2b(b"", digest_size=8).digest(), "little")
    expected = next(splitmix64((source.counter.item() + offset - noise.GOLDEN_GAMMA) % 2**64))
    source.uniform("named"), source.normal()
    assert source.bits(63).item() == expected >> 1


class TwoDice(td.Environment):
    n_observations = 36

    def reset(self, noise):
        return 6 * noise.integer(6) + noise.integer(6)

    def step(self, state, action, noise):
        return self.reset(noise), 0.0, False


def test_a_batch_and_the_engines_throw_the_same_independent_dice(engine):
    batch = td.envs.Batch(TwoDice(), 2000)
    throws = torch.stack([batch.obs, batch.step()[0]])
    assert stats.chisquare(throws.ravel().bincount(minlength=36)).pvalue > 0.001
    played = td.rollout(TwoDice(), episodes=2000, max_episode_steps=1, engine=engine)
    assert [played.state.tolist(), played.next_state.tolist()] == throws.tolist()


@dataclasses.dataclass(frozen=True)
class Drawing(td.Rule):
    """Keeps seven unnamed draws as its values: those of two loops of two rounds, if they run, and one after them."""

    def memory(self, new):
        return {"repeat": new.loop()}

    def update(self, t, values, repeat):
        def first(number):
            values.add(number.long(), by=t.noise.branch(number).uniform())
            values.add(number.long() + 2, by=t.noise.uniform())

        rounds = 2 * t.noise.bits(1)
        repeat(rounds, first)
        repeat(rounds, lambda number: values.add(number.long() + 4, by=t.noise.branch(number).uniform()))
        values.add(t.obs * 0 + 6, by=t.noise.uniform())


def test_unnamed_draws_in_loops_are_independent_on_both_engines_and_in_any_batch():
    def draws(seeds, engine):
        return td.train(td.envs.RandomWalk(7), Drawing(), seeds=seeds, steps=1, record=[], engine=engine).values

    many = draws(20_000, "fused")
    looped = many[:, 0] > 0
    assert (many[looped].T.corrcoef() - torch.eye(7)).abs().max() < 0.04
    for seed in looped.int().argmin().item(), looped.int().argmax().item():
        assert torch.equal(draws([seed], "tensor")[0], many[seed])
