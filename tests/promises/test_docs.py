"""The docs' examples run as they are written."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from matplotlib import pyplot

import torchtd as td
from torchtd.cli import main

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert found
    return "\n".join(found)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in (ROOT / page).read_text(encoding="utf-8")])
def test_python_examples(page, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(blocks(page, "python"), encoding="utf-8")
    results = [made for made in runpy.run_path(str(script)).values() if isinstance(made, td.Result)]
    assert any(result.engine == "fused" for result in results)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text(encoding="utf-8")):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_commands():
    for line in filter(None, blocks("docs/command-line.md", "sh").splitlines()):
        assert main(shlex.split(line)[1:]) == 0, line


def test_the_shared_table_script(capsys):
    runpy.run_path(str(ROOT / "scripts" / "shared_table.py"))
    assert capsys.readouterr().out.count("-13.70") == 2
