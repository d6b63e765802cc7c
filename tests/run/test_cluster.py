"""Sharding over a local dask cluster. A run in this process is the oracle."""

import dataclasses

import pytest
import torch

import torchtd as td
from tests.support.tasks import assert_same, random_mdp
from torchtd.run import checkpoints

distributed = pytest.importorskip("distributed")

RULES = td.Sweep([td.Sarsa(td.Sweep([0.1, 0.5]), lam=0.9), td.QLearning()])
RUN = {"env": random_mdp(0), "rule": RULES, "seeds": 40, "steps": 20, "bins": 5, "engine": "tensor"}
LOCAL = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "silence_logs": 50}


@pytest.fixture
def client():
    """Its workers are threads of this process, which start quickly."""
    with (
        distributed.LocalCluster(n_workers=2, processes=False, protocol="tcp", **LOCAL) as cluster,
        cluster.get_client() as client,
    ):
        yield client


def test_a_lost_worker_changes_no_bit(client, tmp_path, monkeypatch):
    victims, write = list(client.cluster.workers.values())[:1], checkpoints.Checkpoints.write

    def write_and_close(*arguments, **options):
        write(*arguments, **options)
        while victims:
            client.sync(victims.pop().close, executor_wait=False)

    monkeypatch.setattr(checkpoints.Checkpoints, "write", write_and_close)
    assert_same(td.train(**RUN, client=client, out=tmp_path), td.train(**RUN))
    assert len(client.nthreads()) == 1


def test_shards_are_saved_as_they_arrive_and_resume_anywhere(client, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "tick", lambda self, save: 1 / (not self.parts()))
        with pytest.raises(ZeroDivisionError):
            td.train(**RUN, client=client, out=tmp_path)
    assert any(tmp_path.glob("unfinished/part-*"))
    assert_same(td.resume(tmp_path), td.train(**RUN))
    assert torch.equal(td.resume(tmp_path, 40, client=client).weights, td.train(**RUN | {"steps": 40}).weights)


def test_own_classes_reach_the_workers_and_their_warnings_come_back(client):
    @dataclasses.dataclass(frozen=True)
    class Unfusable(td.TD):
        def bootstrap(self, t, values):
            return values.read(t.next_obs) * bool(t.reward.isfinite().all())

    walk = td.envs.RandomWalk()
    with pytest.warns(td.TorchTDWarning, match="slower tensor engine"):
        result = td.train(walk, Unfusable(), seeds=2, steps=9, client=client)
    assert_same(result, td.train(walk, td.TD(), seeds=2, steps=9, engine="tensor"))
    with pytest.raises(td.SettingError, match="'cuda:99' is not available"):
        td.train(walk, td.TD(), steps=9, client=client, device="cuda:99")
    with pytest.raises(td.SettingError, match="callback cannot be used with client"):
        td.train(walk, td.TD(), steps=9, client=client, callback=print)
