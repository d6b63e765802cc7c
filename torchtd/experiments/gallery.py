"""Every experiment in a folder of its own, and a web page that shows them all."""

import html
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torchtd.experiments import EXPERIMENTS, Tables, reproduce
from torchtd.results.folders import claimed

INDEX = "index.html"
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>torchtd experiments</title>
<style>
body { font-family: sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
img { max-width: 100%; max-height: 34em }
nav a { margin-right: 0.5em; white-space: nowrap }
table { border-collapse: collapse }
th, td { padding: 0.15em 0.7em; text-align: right; border-bottom: 1px solid #ddd }
</style>
<h1>torchtd experiments</h1>
<p>Examples and figures are those of Sutton &amp; Barto, <i>Reinforcement Learning</i>, 2nd edition.
A model read most of the published values off the figures.</p>"""


class Outcome(NamedTuple):
    name: str
    seconds: float
    tables: Tables
    failure: str  # empty if there was none


def gallery(out: str | os.PathLike[str], progress: bool | None = None) -> Iterator[Outcome]:
    """Run the experiments one by one, past any that fail. The page is up to date whenever an outcome is yielded."""
    links: list[str] = []
    sections: list[str] = []
    with claimed(out) as folder:
        for name in EXPERIMENTS:
            began, tables, failure = time.perf_counter(), {}, ""
            try:
                tables = reproduce(name, folder / name, progress)
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
            outcome = Outcome(name, time.perf_counter() - began, tables, failure)
            links.append(f'<a href="#{name}">{name}</a>')
            sections.extend(_section(outcome, folder))
            (folder / INDEX).write_text("\n".join([HEAD, "<nav>", *links, "</nav>", *sections]), encoding="utf-8")
            yield outcome


def _section(outcome: Outcome, folder: Path) -> Iterator[str]:
    name = outcome.name
    yield f'<h2 id="{name}">{name}</h2>\n<p>{html.escape(EXPERIMENTS[name])} ({outcome.seconds:.1f} s)</p>'
    if outcome.failure:
        yield f"<p><strong>Failed.</strong> {html.escape(outcome.failure)}</p>"
    for path in sorted((folder / name).glob("*.png")):
        yield f'<img src="{name}/{path.name}" alt="{name}: {path.stem}">'
    for title, table in outcome.tables.items():
        yield f'<h3><a href="{name}/{title}.csv">{title}</a></h3>'
        yield table.to_html(index=False, border=0, float_format="{:.6g}".format)
