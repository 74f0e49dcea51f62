"""The Python blocks of each page run, top to bottom, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from shardpipes.cli import _parser

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), namespace)
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_commands_in_the_pages_parse():
    text = "".join(page.read_text() for page in PAGES)
    commands = re.findall(r"^\$ shardpipes (.*)$", text, re.MULTILINE)
    assert len(commands) > 3
    for command in commands:
        assert callable(_parser().parse_args(shlex.split(command, comments=True)).run)
