import re

import pytest

import graphtrace
from graphtrace.cli.main import VERBS
from tests.support.helpers import ROOT, python, write

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def test_the_tutorial_runs(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    result = python(write(tmp_path, "\n".join(blocks)), cwd=tmp_path)
    assert result.returncode == 0 and "Peak of one step" in result.stdout, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_has_every_name_and_verb():
    reference = (ROOT / "docs/reference.md").read_text()
    verbs = [f"graphtrace {verb.__name__.rpartition('.')[2]}" for verb in VERBS]
    assert [name for name in graphtrace.__all__ + verbs if f"`{name}" not in reference] == []
