"""What newcomers write, which must give what they meant or an error."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

import torchtd as td
from torchtd.cli import main

LOG = pd.DataFrame({"episode": [0, 0, 1], "state": list("ABB"), "action": list("lrl"), "reward": [0, 1, 2]})


@pytest.mark.parametrize("name", ["done", "Terminal"])
def test_a_done_column_says_how_episodes_end(name):
    log = LOG.assign(next_state=list("BAA"), **{name: [0, 0, 1]})
    assert td.Episodes.from_frame(log).terminated.tolist() == [False, False, True]
    assert td.Episodes.from_frame(log.assign(truncated=[0, 0, 1])).terminated.tolist() == [False, True, False]
    with pytest.raises(td.SettingError, match=f"row 0: {name.lower()} is true, but the episode has later rows"):
        td.Episodes.from_frame(LOG.assign(**{name: 1}))


def test_fit_starts_from_an_array():
    episodes = td.Episodes.from_frame(LOG)
    assert td.fit(episodes, td.TD(0.5), init=np.array([4, 8]), engine="tensor").values.tolist() == [[6, 3.25]]
    for rule, update in (td.DoubleQ(), "step"), (td.LSTD(ridge=1), "step"), (td.QLearning(), "batch"):
        plain = td.fit(episodes, rule, init=3, update=update, engine="tensor").weights
        assert torch.equal(td.fit(episodes, rule, init=plain[0] * 0 + 3, update=update, engine="tensor").weights, plain)
    with pytest.raises(td.SettingError, match=r"shape \[3\], but this run needs \[2\]"):
        td.fit(episodes, td.TD(), init=np.ones(3), engine="tensor")


def test_a_solution_drives_a_task_with_hidden_states_and_unavailable_actions():
    mdp = td.envs.FiniteMDP(
        state=[0, 0, 1, 1, 2, 2],
        action=[0, 1] * 3,
        next_state=[1, 1, 2, 2, 0, 0],
        reward=[1, 0, 0, 1, 1, 5],
        terminated=[False] * 4 + [True] * 2,
        observations=[0, 0, 1],
        available=[[True, True], [True, False]],
    )
    episodes = td.rollout(mdp, td.solve(mdp).policy, episodes=8, engine="tensor")
    assert episodes.action.tolist() == [0, 1, 0] * 8
    assert episodes.state.tolist() == [0, 0, 1] * 8


def test_replacing_the_rules_of_a_racetrack_is_refused():
    env = td.envs.Racetrack("S..F")
    with pytest.raises(td.SettingError, match="make a new Racetrack"):
        dataclasses.replace(env, rules="course")
    assert dataclasses.replace(env, slip=0.5) == td.envs.Racetrack("S..F", slip=0.5)
    assert td.envs.Racetrack("S..F", rules="course", crash=env.crash).crash == "restart"


def test_a_track_may_be_a_data_frame():
    assert td.envs.Racetrack(pd.DataFrame([list("S.#"), list("..F")])).grid.tolist() == [[2, 1, 0], [1, 1, 3]]


@pytest.mark.parametrize("drawn", ["S,,G/#,,#", 'S;"";G/#;"";#', "S\t\tG/#\t\t#", "#S G/## #"])
def test_a_blank_cell_of_a_grid_is_not_dropped(drawn):
    with pytest.raises(td.SettingError, match="row 1 has a blank cell"):
        td.envs.GridWorld(drawn)


def test_bounds_given_as_a_pair_for_each_coordinate_are_refused():
    with pytest.raises(td.SettingError, match="no width"):
        td.train(td.envs.MountainCar(), td.Sarsa(), features=td.Tiles(bounds=[(-1, 1), (-1, 1)]), steps=1)


def test_a_step_that_swaps_its_reward_and_its_flag_is_refused():
    class Swapped(td.envs.RandomWalk):
        def step(self, state, action, noise):
            return state, state == 0, -1.0

    with pytest.raises(td.SettingError, match="reward, terminated"):
        td.train(Swapped(), td.TD(), steps=1, engine="tensor")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train random-walk td --steps 1 --seeds 1,000", "a comma makes a list"),
        ("train random-walk td --steps 1 --alpha 0,05", "a comma makes a list"),
        ("train mountain-car sarsa --steps 1", "pass features such as 'tiles'"),
    ],
)
def test_the_command_line_names_the_cause_in_its_own_words(command, cause, capsys, tmp_path):
    assert main([*command.split(), "--out", str(tmp_path / "run")]) == 2
    assert cause in capsys.readouterr().err


def test_a_default_that_would_be_ignored_is_refused():
    class Plain(td.envs.CliffWalking):
        slip: float = 0.2

    @dataclasses.dataclass(frozen=True)
    class Unannotated(td.Sarsa):
        lam = 0.9

    for kind in Plain, Unannotated:
        with pytest.raises(td.SettingError, match="would be ignored"):
            kind()
