import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

import torchtd as td


def is_wall(row, column):
    narrowing = row > 65 / 2 and column < 7 and column + 0.2 * (65 - row) < 8
    return row + column < 7 or (row > 9 and column > 16) or narrowing


def drive(row, column, up, right, action):
    """The notebook's rules for one car: the next state or None, and the reward."""
    up, right = min(max(up + action // 3 - 1, 0), 5), min(max(right + action % 3 - 1, 0), 5)
    if up == right == 0:
        up = 1
    landing, reward = (row - up, column + right), -1
    if 0 <= landing[0] < 10 and landing[1] >= 25:
        return None, 0
    if landing[0] < 0 or is_wall(*landing):
        landing, reward = (row - 1, column) if row > 0 and not is_wall(row - 1, column) else (row, column + 1), -5
    return (None, 0) if landing[1] >= 25 else ((*landing, up, right), reward)


def test_the_map_and_its_published_counts():
    env = td.envs.Racetrack()
    assert (env.grid == 0).tolist() == [[is_wall(row, column) for column in range(25)] for row in range(65)]
    assert ((env.grid > 0).sum(), len(np.unique(env.cells, axis=0)), env.n_observations) == (998, 730, 14_928)


def test_every_transition_follows_the_rules():
    env = td.envs.Racetrack()
    state, action = torch.arange(14_928).repeat_interleave(9), torch.arange(9).repeat(14_928)
    after, reward, ended = env.step(state, action, td.Noise.from_seed(0, len(state)))
    cars = [tuple(car) for car in env.states.tolist()]
    simulated = [
        (None if end else cars[s], r) for s, r, end in zip(after.tolist(), reward.tolist(), ended.tolist(), strict=True)
    ]
    assert simulated == [drive(*car, action) for car in cars for action in range(9)]


def test_cars_start_evenly_along_the_line_and_show_their_cell():
    env = td.envs.Racetrack(observe="position")
    batch = td.envs.Batch(env, 20_000)
    starts, counts = np.unique(env.states[batch.state], axis=0, return_counts=True)
    assert starts.tolist() == [[64, column, 1, 0] for column in range(7, 17)]
    assert counts == pytest.approx(2000, abs=170)
    assert (env.cells[env.observation(torch.arange(14_928))] == env.states[:, :2]).all()


def test_the_published_optima():
    env = td.envs.Racetrack()
    solution = td.solve(env, gamma=1.0)
    assert solution.start_value == pytest.approx(-13.7, abs=1e-12)
    assert sorted(solution.v[:10].round().tolist(), reverse=True) == [-13] * 4 + [-14] * 5 + [-15]
    assert td.solve(env).start_value == pytest.approx(-12.861285, abs=5e-7)


@pytest.mark.parametrize("observe", ["state", "position"])
def test_the_optimal_policy_earns_the_optimum(observe):
    env = td.envs.Racetrack(observe=observe)
    policy = td.solve(env, gamma=1).policy
    assert td.evaluate(env, policy, gamma=1).start_value == pytest.approx(-13.7)
    assert set(td.rollout(env, policy, episodes=200).returns) == {-13, -14, -15}


def test_replacing_the_rules_of_a_racetrack_is_refused():
    env = td.envs.Racetrack("S..F")
    with pytest.raises(td.SettingError, match="make a new Racetrack"):
        dataclasses.replace(env, rules="course")
    assert dataclasses.replace(env, slip=0.5) == td.envs.Racetrack("S..F", slip=0.5)
    assert td.envs.Racetrack("S..F", rules="course", crash=env.crash).crash == "restart"


def test_a_track_may_be_a_data_frame():
    assert td.envs.Racetrack(pd.DataFrame([list("S.#"), list("..F")])).grid.tolist() == [[2, 1, 0], [1, 1, 3]]
