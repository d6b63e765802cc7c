import re

import numpy as np
import pytest
import torch

import torchtd as td
from torchtd.envs import Racetrack

GRID = np.array([[0, 0, 1, 1, 3], [0, 1, 1, 0, 0], [2, 1, 1, 1, 1]])
LEGEND = {"0": "wall", "1": "road", "2": "start", "3": "finish"}
ZMDP = "discount 0.9\nerrorProbability 0.25\nuseMaxCost 1\nmaxCost 1000\nuseErrorIsWind 0\n---\n"


def drawn(symbols, between="", grid=GRID):
    return "".join(between.join(symbols[cell] for cell in row) + "\n" for row in grid)


FORMATS = {
    "bare": drawn("#.SF"),
    "course": "3,5\n" + drawn("#.SF"),
    "dim": "dim: 3 5\n" + drawn("x.sg"),
    "mdp-lib": "5\n3\n" + drawn("X SG"),
    "zmdp": ZMDP + "# a comment\n" + drawn("@ sf"),
    "digits": drawn("01sf"),
    "csv": drawn("0123", ","),
    "floats": drawn(["0.0", "1.0", "2.0", "3.0"], ", "),
    "savetxt": drawn([f"{digit:.18e}" for digit in range(4)], " "),
    "spreadsheet": drawn(["#", "", "S", "F"], ","),
    "tabs": drawn("#.SF", "\t"),
}
SAVED = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "no final newline": lambda text: text[:-1],
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\n") + " \n",
    "other case": str.swapcase,
    "semicolons": lambda text: text.replace(",", ";") + ";;;;\n",
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
}


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_however_it_is_saved(tmp_path, form):
    for name, save in SAVED.items():
        if (form, name) != ("zmdp", "trailing spaces"):  # ambiguous without a border
            (path := tmp_path / "track").write_bytes(save(FORMATS[form]).encode())
            assert Racetrack(path, legend=LEGEND).grid.tolist() == GRID.tolist(), name


def test_padding_outside_a_border_is_not_road():
    bordered = np.pad(GRID, 1)
    padded = "".join(f"    {row}  \n" for row in drawn("@ sf", grid=bordered).splitlines())
    assert Racetrack(padded).grid.tolist() == Racetrack(ZMDP + padded).grid.tolist() == bordered.tolist()


@pytest.mark.parametrize("track", [GRID, GRID.astype(float), torch.tensor(GRID), GRID.tolist(), drawn("#.SF").split()])
def test_arrays(track):
    assert Racetrack(track, legend="0=wall, 1=Road,2=start,3=finish").grid.tolist() == GRID.tolist()


def test_a_legend_overrides_the_usual_symbols_and_can_tell_cases_apart():
    legend = {"a": "wall", "A": "road", "f": "start", "s": "finish"}
    assert Racetrack(drawn("aAfs"), legend=legend).grid.tolist() == GRID.tolist()


def test_zmdp_settings_hold_under_its_own_rules():
    found = [Racetrack(FORMATS["zmdp"], **given) for given in ({}, {"slip": 0.5}, {"rules": "bonet"})]
    assert [(env.slip, env.gamma) for env in found] == [(0.25, 0.9), (0.5, 0.9), (0.3, 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (drawn("#..F"), "lines 1 to 3: the map has no start cell"),
        (drawn("#.S."), "lines 1 to 3: the map has no finish cell"),
        ("\nF#\n##\n#S\n", "line 4: no finish can be reached"),
        ("3,5\n" + drawn("#.cF"), "line 4: unknown symbol 'c' in column 1"),
        (FORMATS["csv"], "8 of '1', 5 of '0', 1 of '3', 1 of '2'"),
        (FORMATS["csv"], f"legend={LEGEND!r}"),
        ("5,3\n" + drawn("#.SF"), "line 1: the header says 5 rows of 3, but the map has 3 rows of 5"),
        ("3\n5\n" + drawn("XoSG"), "line 1: the header says 5 rows of 3"),
        ("5\n3\n" + drawn("X SG").rstrip(), "line 5: the rows have 5 cells, but this one has 1 (spaces are road"),
        ("My track\n" + FORMATS["course"], "line 1: the rows have 5 cells, but this one has 8. If it is a title"),
        (FORMATS["zmdp"].replace("Wind 0", "Wind 1"), "line 5: the ZMDP option useErrorIsWind 1 is not implemented"),
        (FORMATS["zmdp"].replace("0.25", "2"), "line 2: errorProbability must be between 0 and 1"),
        (FORMATS["zmdp"].replace("0.25", "high"), "line 2: expected a ZMDP option and a number"),
        (" S \n  F\n", "line 1: every row has a space at its edge"),
        ("\n\n", "holds no map"),
        ("SF\n" * 2001, "past the limit"),
        ("S" * 100_000 + "F", "past the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, text, message):
    (path := tmp_path / "mine.txt").write_text(text)
    with pytest.raises(td.SettingError, match=f"mine.txt.*{re.escape(message)}"):
        Racetrack(str(path))


def test_files_that_are_not_text(tmp_path):
    (tmp_path / "image").write_bytes(b"\x89PNG\r\n")
    for path, cause in (tmp_path / "image", "not UTF-8"), (tmp_path, "cannot read"), (tmp_path / "gone", "cannot read"):
        with pytest.raises(td.SettingError, match=cause):
            Racetrack(path)


@pytest.mark.parametrize("legend", ["0", "0=lava", "1=wall,1.0=road", 3])
def test_bad_legends(legend):
    with pytest.raises(td.SettingError, match=r"^legend"):
        Racetrack(FORMATS["csv"], legend=legend)


def test_damaged_files_are_read_or_refused_cleanly():
    random, outcomes = np.random.default_rng(0), set()
    for text in [*FORMATS.values()] * 30:
        letters = list(text)
        for place in random.integers(len(letters), size=3):
            letters[place] = random.choice([*'#. ,;\t\n0-"SF', "", "  "])
        try:
            outcomes.add(bool(Racetrack("".join(letters) + "\n", legend=LEGEND).n_observations))
        except td.SettingError:
            outcomes.add(False)
    assert outcomes == {True, False}
