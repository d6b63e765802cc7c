import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import torchtd as td
from torchtd.envs import CliffWalking, DynaMaze, GridWorld, WindyGridworld


@pytest.mark.parametrize(
    ("env", "states", "value"),
    [
        (CliffWalking(), 37, -13),
        (WindyGridworld(), 69, -15),
        (WindyGridworld(moves=8), 69, -7),
        (DynaMaze(), 46, 0.95**13),
    ],
)
def test_shortest_ways(env, states, value):
    assert (env.n_observations, td.solve(env).start_value) == (states, pytest.approx(value))


def test_russell_and_norvigs_grid():
    env = GridWorld("...G/.#.H/S...", slip=0.2, step_reward=-0.04, goal_reward=0.96, fall_reward=-1.04)
    published = [[0.812, 0.868, 0.918, np.nan], [0.762, np.nan, 0.660, np.nan], [0.705, 0.655, 0.611, 0.388]]
    assert_allclose(env.on_grid(td.solve(env).v), published, atol=5e-4)


def test_wind_blows_from_the_column_that_is_left():
    env = WindyGridworld(moves=9, gust=2 / 3)
    model = env.model()
    moves = [(-1, 0), (0, 1), (1, 0), (0, -1), (-1, 1), (1, 1), (1, -1), (-1, -1), (0, 0)]
    for state, action in np.ndindex(69, 9):
        (row, column), (down, right) = env.cells[state].tolist(), moves[action]
        wind = int("0001112210"[column])
        winds = [wind - 1, wind, wind + 1] if wind else [0, 0, 0]
        expected = [[min(max(row + down - up, 0), 6), min(max(column + right, 0), 9)] for up in winds]
        rows = (model.state == state) & (model.action == action)
        found = np.where(model.terminated[rows, None], [3, 7], env.cells[model.next_state[rows]])
        assert sorted(found.tolist()) == sorted(expected)
        assert_allclose(model.probability[rows], 1 / 3)


def test_wind_does_not_blow_through_a_wall():
    env = GridWorld("G/#/./S", wind=[3])
    assert set(env.model().next_state) == {0}
    assert not env.model().terminated.any()


def test_a_cliff_leads_to_any_start():
    model = GridWorld("SCS/..G").model()
    rows = (model.state == 0) & (model.action == 1)
    assert [*zip(model.next_state[rows], model.probability[rows], model.reward[rows], strict=True)] == [
        (0, 0.5, -100),
        (1, 0.5, -100),
    ]


@pytest.mark.parametrize("text", ["s.#/.hg", "\r\n  S.#\r\n\r\n  .HG\r\n", "S . #\n. H G", ["S.#", ".HG"]])
def test_ways_to_write_a_map(text):
    assert_array_equal(GridWorld(text).grid, [["S", ".", "#"], [".", "H", "G"]])


def test_a_map_file_is_read_once(tmp_path):
    path = tmp_path / "maze.csv"
    path.write_bytes(b'\xef\xbb\xbfS;.;"#"\r\n;;\r\n.;H;G')
    assert GridWorld(path) == GridWorld(str(path)) == GridWorld("S.#/.HG")
    path.write_text("S.#\n\n.G\n")
    with pytest.raises(td.SettingError, match=r"maze\.csv, line 3 has 2 cells"):
        GridWorld(path)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"map": ""}, "no start"),
        ({"map": "S../.x."}, "row 2 has the unknown symbol 'x'"),
        ({"map": "S../.G"}, "row 2 has 2 cells, but the first row has 3"),
        ({"map": "absent/maze.txt"}, "name a file that exists"),
        ({"map": 3}, "map must be text"),
        ({"wind": (1, 2)}, "each of the map's 4 columns"),
        ({"wind": (0, 0, 0.5, 0)}, "each of wind must be a whole number"),
        ({"moves": 5}, "4, 8 or 9"),
        ({"slip": 2}, "slip must be between"),
    ],
)
def test_bad_grids_are_refused(fields, cause):
    with pytest.raises(td.SettingError, match=cause):
        GridWorld(**fields)


@pytest.mark.parametrize("drawn", ["S,,G/#,,#", 'S;"";G/#;"";#', "S\t\tG/#\t\t#", "#S G/## #"])
def test_a_blank_cell_of_a_grid_is_not_dropped(drawn):
    with pytest.raises(td.SettingError, match="row 1 has a blank cell"):
        td.envs.GridWorld(drawn)


@pytest.mark.parametrize("swept", ["map", "moves"])
def test_a_swept_grid_reopens_without_its_file(tmp_path, swept):
    (path := tmp_path / "own.txt").write_text("S.\n.G\n")
    env = GridWorld(td.Sweep([str(path), "SG"])) if swept == "map" else GridWorld(path, moves=td.Sweep([4, 8]))
    td.train(env, td.QLearning(1.0), steps=500, out=tmp_path / "run")
    path.unlink()
    greedy = td.load(tmp_path / "run").greedy_return()
    assert greedy.values.ravel().tolist() == [-2, -1]
    assert greedy[swept].values.tolist() == ([str(path), "SG"] if swept == "map" else [4, 8])


def test_a_step_that_a_decorator_replaces_has_no_model():
    class Changed(td.envs.CliffWalking):
        pass

    Changed.step = lambda self, state, action, noise: (state, -10.0, state >= 0)
    with pytest.raises(td.SettingError, match="has no model"):
        td.solve(Changed())
