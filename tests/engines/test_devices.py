"""The tensor engine on a GPU, where there is one."""

import pytest
import torch
from numpy.testing import assert_allclose

import torchtd as td
from tests.tasks import random_mdp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("rule", [td.QLearning(td.Sweep([0.1, 0.5])), td.Sarsa()], ids=["q", "sarsa"])
def test_one_step_rules_give_the_cpus_bits(rule):
    cpu, gpu = (td.train(random_mdp(0), rule, seeds=9, steps=300, device=device) for device in ("cpu", "cuda"))
    assert torch.equal(gpu.values.cpu(), cpu.values)
    assert gpu.summary.equals(cpu.summary)


@pytest.mark.parametrize("rule", [td.TD(lam=0.8), td.MonteCarlo()], ids=["td", "monte carlo"])
@pytest.mark.parametrize("envs", [1, 20])
def test_prediction_agrees_to_rounding(rule, envs):
    env = random_mdp(1, states=50, actions=0)
    cpu, gpu = (td.train(env, rule, seeds=3, envs=envs, episodes=10, device=device) for device in ("cpu", "cuda"))
    assert_allclose(gpu.values.cpu(), cpu.values, atol=1e-4)
    assert_allclose(gpu.curves["rms"], cpu.curves["rms"], atol=1e-4)
