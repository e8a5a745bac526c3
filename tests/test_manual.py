"""A hint that names a page of the manual names a file that the user has."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from carl.runtime import manual

ROOT = Path(__file__).parent.parent


def test_a_wrong_value_names_the_page_by_a_path_that_opens_from_anywhere(scratch):
    words = ["train", "--model", "m", "--data", "d.csv", "--set", "training.steps=x", "--json"]
    program = Path(sys.executable).with_name("carl")
    said = subprocess.run([program, *words], capture_output=True, text=True, cwd=scratch).stdout
    hint = json.loads(said)["error"]["hint"]
    assert hint == f"{ROOT / 'docs' / 'configuration.md'} describes every key."


def test_an_install_names_its_own_copy_or_else_the_repository(tmp_path):
    (runtime := tmp_path / "carl" / "runtime").mkdir(parents=True)
    page = runpy.run_path(shutil.copy(manual.__file__, runtime))["page"]
    assert page("gate.md") == "docs/gate.md in CARL's repository"
    (shipped := tmp_path / manual.SHIPPED).mkdir()
    (shipped / "gate.md").touch()
    assert page("gate.md") == str(shipped / "gate.md")


def test_every_page_that_a_hint_names_exists_and_none_is_named_bare():
    source = "\n".join(it.read_text("utf-8") for it in (ROOT / "src").rglob("*.py"))
    named = re.findall(r"""\bpage\(['"]([\w/-]+\.md)['"]\)""", source)
    assert named and [it for it in named if not (ROOT / "docs" / it).is_file()] == []
    assert re.findall(r'(?<!")"[^"\n]*\bdocs/[\w/-]+\.md[^"\n]*"(?!")', source) == []


def test_the_reference_spells_each_flag_as_its_help_does(carl):
    reference = (ROOT / "docs" / "commands.md").read_text("utf-8")
    for command in ("infer", "eval compare", "run stop"):
        section = reference.partition(f"# carl {command}\n")[2].partition("\n#")[0]
        flags, helped = (
            re.findall(r"(?m)^\| `(--[^`]+)`", section),
            carl(*command.split(), "-h").out,
        )
        assert flags and [it for it in flags if f"  {it} " not in helped] == []
