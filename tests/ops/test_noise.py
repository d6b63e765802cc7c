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
