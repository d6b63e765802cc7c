"""A trace gives the same bits whether it is kept whole or as a list of its live entries."""

import pytest
import torch

import torchtd as td
from torchtd.memory import entries

CLIFF, CAR = td.envs.CliffWalking(), td.envs.MountainCar()
LAMS = td.Sweep([0.0, 0.9])


@pytest.mark.parametrize(
    ("env", "rule", "options"),
    [
        (CLIFF, td.QLearning(0.3, lam=LAMS), {"update": "episode"}),
        (CLIFF, td.Retrace(td.VisitDecay(power=0.6), lam=LAMS, trace="clearing"), {}),
        (CAR, td.Sarsa(0.1, lam=LAMS, trace="true-online"), {"features": td.Tiles(3, 4)}),
    ],
    ids=["watkins", "retrace", "tiles"],
)
def test_a_whole_trace_equals_a_list(env, rule, options, monkeypatch):
    def run(engine):
        return td.train(env, rule, seeds=3, episodes=3, max_episode_steps=40, engine=engine, **options).weights

    whole = run("fused")
    assert whole.any()
    assert torch.equal(whole, run("tensor"))
    monkeypatch.setattr(entries, "FULL_LIMIT", 0)
    assert torch.equal(whole, run("fused"))
