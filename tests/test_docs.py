"""The docs' examples run as they are written."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from matplotlib import pyplot

from torchtd.cli import main

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return "\n".join(found)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/extending.md"])
def test_python_examples(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(blocks(page, "python"), encoding="utf-8")
    assert runpy.run_path(str(script))["result"].engine == "fused"


def test_commands():
    for line in filter(None, blocks("docs/command-line.md", "sh").splitlines()):
        assert main(shlex.split(line)[1:]) == 0, line


def test_the_shared_table_script(capsys):
    runpy.run_path(str(ROOT / "scripts" / "shared_table.py"))
    assert capsys.readouterr().out.count("-13.70") == 2
