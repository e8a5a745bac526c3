"""The manual against the code."""

import re
from pathlib import Path

from carl.runtime.index import GROUPS, OPERATIONS
from carl.runtime.validation import keys
from carl.train.config import load_config
from carl.train.schema import Config

ROOT = Path(__file__).parent.parent


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_every_config_key_and_command_is_documented():
    words = set(re.findall(r"\w+", page("configuration.md") + page("coherence.md")))
    assert {key[-1] for key in keys(Config)} - words == set()
    commands = [f"carl {name.replace('.', ' ')}" for name in OPERATIONS]
    assert [command for command in commands if command not in page("commands.md")] == []


def test_the_example_config_is_valid(scratch):
    example = re.search(r"```yaml\n(.*?)```", page("configuration.md"), re.DOTALL)[1]
    (scratch / "carl.yaml").write_text(example)
    assert load_config(scratch / "carl.yaml", [], scratch).name == "ticket-router"


def test_links_lead_somewhere():
    for file in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", file.read_text("utf-8")):
            text = (file.parent / target if target else file).read_text("utf-8")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert not anchor or anchor in anchors


def test_every_group_of_operations_has_a_summary():
    assert {name.rpartition(".")[0] for name in OPERATIONS} - {""} <= {*GROUPS, *OPERATIONS}
