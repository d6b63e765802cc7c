import numpy as np
import pytest
import torch
import xarray
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import torchtd as td


@pytest.fixture
def ax():
    return Figure().add_subplot()


def labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_curves_are_means_over_seeds(ax):
    result = td.train(td.envs.RandomWalk(), td.TD(td.Sweep([0.05, 0.1])), seeds=5, episodes=10)
    assert td.plot.curves(result, ax=ax) is ax
    assert_allclose([line.get_ydata() for line in ax.lines], result.curves["rms"].mean("seed"), rtol=1e-6)
    assert (labels(ax), ax.get_xlabel(), ax.get_ylabel()) == (["α = 0.05", "α = 0.1"], "episode", "RMS error")


def test_missing_and_diverged_learners_are_shown(ax):
    result = td.train(td.envs.RandomWalk(), td.TD(td.Sweep([0.1, 1e9])), seeds=4, steps=500)
    td.plot.curves(result, "return", ax=ax)
    solid, dotted = ax.lines[:2]
    assert np.isnan(solid.get_ydata()).tolist() == result.curves["return"][0].isnull().any("seed").values.tolist()
    assert dotted.get_linestyle() == ":"
    assert labels(ax)[1].endswith("4 of 4 diverged")


def test_the_best_setting_is_never_one_with_a_failed_learner(ax):
    scores = xarray.DataArray(
        [[[0.0, np.nan], [3, 5]], [[1, 3], [7, 9]]], {"lam": [0, 1], "alpha": [0.9, 0.1], "seed": [0, 1]}, name="rms"
    )
    assert td.plot.error(scores, "lam", best="alpha", ax=ax).lines[0].get_ydata().tolist() == [4, 2]
    ax.clear()
    assert td.plot.error(scores.rename("return"), "lam", best="alpha", ax=ax).lines[0].get_ydata().tolist() == [4, 8]
    ax.clear()
    cross = td.plot.error(scores, "alpha", ax=ax).lines[1]
    assert (cross.get_marker(), cross.get_xdata().tolist()) == ("x", [0.9])


def test_a_users_text_stays_text(ax):
    name = r"_cost in $\nosuchcommand$"
    result = td.train(td.envs.RandomWalk(), td.TD(), steps=9, record={name: lambda values: values.sum(1)})
    td.plot.curves(result, ax=ax, label=name).figure.draw_without_rendering()
    assert [*labels(ax), ax.get_ylabel()] == [name, name]


def test_the_racetrack_pictures(ax):
    env = td.envs.Racetrack(observe="position")
    assert (td.plot.track(env, ax=ax).images[0].get_array() == env.grid).all()
    actions = np.arange(730) % 9
    shown = td.plot.policy(env, td.Fixed(actions), ax=ax).images[-1].get_array()
    assert (shown[*env.cells.T].tolist(), shown.count()) == (actions.tolist(), 730)
    episodes = td.rollout(env, td.solve(env).policy, episodes=3)
    panels = td.plot.episodes(env, episodes, figure=Figure()).axes
    assert [len(panel.lines[0].get_ydata()) for panel in panels] == episodes.lengths.tolist()
    assert {panel.lines[0].get_ydata()[0] for panel in panels} == {64}


def test_an_exploding_error_does_not_flatten_the_others():
    result = td.train(td.envs.RandomWalk(19), td.TD(td.Sweep([0.1, 0.5, 3])), seeds=3, episodes=8, dtype=torch.float64)
    for draw in td.plot.curves, td.plot.error:
        ax = draw(result, ax=Figure().add_subplot())
        assert 0.5 < ax.get_ylim()[1] < 2
        assert "off the scale" in ax.get_title("right")
