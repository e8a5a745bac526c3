"""What a newcomer reads first."""

import io
import re
import shlex
from pathlib import Path

import pytest

from carl.cli import binding, outline
from carl.cli.render import render
from carl.cli.router import VERBS, route
from carl.runtime.index import OPERATIONS
from tests.test_cli import make_run

ROOT = Path(__file__).parent.parent


def test_help_leads_with_five_verbs_and_names_them_all(carl):
    brief, full = carl("--help").out, carl("help", "--all").out
    described = re.findall(r"^  (\S+) +[A-Z]", brief, re.MULTILINE)
    assert described[:5] == ["demo", "train", "infer", "eval", "export"]
    assert {*VERBS} <= {*brief.split()} and len(brief.splitlines()) <= 40
    assert sorted(re.findall(r"^  (\S+) +[A-Z]", full, re.MULTILINE)) == VERBS
    assert max(map(len, (brief + full).splitlines())) <= 80
    assert "More:" not in full, "Give the new verb a place in cli/outline.py."


@pytest.mark.slow
def test_every_commands_help_fits_80_columns_and_names_no_python_type(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name in (name for name, entry in OPERATIONS.items() if entry.command):
        shown = binding.parse([*name.split("."), "--help"])
        assert max(map(len, shown.splitlines())) <= 80, name
        assert not re.search(r"<(str|int|float)>|^Usage.*\{", shown), name


def test_the_examples_in_help_and_the_readme_parse(carl):
    readme = "\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    typed = re.findall(r"^carl (.*)", readme, re.MULTILINE)
    assert typed and "Examples:\n  carl export last" in carl("export", "--help").out
    for each in [*typed, *(it for listed in outline.EXAMPLES.values() for it in listed)]:
        asked = route(shlex.split(each, comments=True))
        assert isinstance(binding.parse(asked.words), binding.Call), each


def test_a_result_is_short_of_the_home_folder_and_breaks_between_words(scratch, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    for name, value in {"HOME": scratch.parent, "COLUMNS": 40, "TERM": "xterm"}.items():
        monkeypatch.setenv(name, str(value))
    run = make_run(scratch)
    run.update(warnings=[{"code": "x", "message": "incomprehensible " * 3}])
    shown = re.sub("\x1b.*?m", "", render("run.show", run.read(), {"run": run.id}, Terminal()))
    assert f"Folder    ~/state/runs/{run.id}\n" in shown
    assert [line[10:].strip() for line in shown.splitlines()[-3:]] == ["incomprehensible"] * 3
