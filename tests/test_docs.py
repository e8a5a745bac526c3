"""The hand-written manual against the code. `make lint` holds the generated pages fresh."""

import os
import re
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

from carl.cli import outline
from carl.runtime.index import GROUPS, OPERATIONS
from carl.train.config import load_config
from scripts.references import commands, errors
from scripts.references.markdown import anchor

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("paper/*.md")])
MANUAL = [each for each in PAGES if each.name not in ("CHANGELOG.md", "CLAUDE.md")]


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


@cache
def links_and_anchors(file):
    links, anchors = [], []
    tokens = MarkdownIt().enable("table").parse(file.read_text(encoding="utf-8"))
    for before, token in zip([None, *tokens], tokens, strict=False):
        inside = token.children or []
        links += [it.attrs.get("href") or it.attrs["src"] for it in inside if it.attrs]
        if before and before.type == "heading_open":
            name = anchor("".join(it.content for it in inside))
            taken = sum(bool(re.fullmatch(rf"{re.escape(name)}(-\d+)?", it)) for it in anchors)
            anchors.append(f"{name}-{taken}" if name in anchors else name)
    return links, anchors


def broken_links(file):
    for link in links_and_anchors(file)[0]:
        path, _, place = link.partition("#")
        target = Path(os.path.normpath(file.parent / path)) if path else file
        if re.match(r"[a-z]+:", link):
            continue
        if not target.exists() or (place and place not in links_and_anchors(target)[1]):
            yield link


def test_links_lead_somewhere():
    assert {
        str(it.relative_to(ROOT)): found for it in PAGES if (found := [*broken_links(it)])
    } == {}


def test_a_broken_link_is_found(scratch):
    (scratch / "two-words.md").write_text("# `carl` run\n## Same\n## Same\n```\n# Comment\n```\n")
    good = ["two-words.md#carl-run", "two-words.md#same-1", "#here", "https://example.org/a.md"]
    bad = ["two-words.md#comment", "two-words.md#same-2", "gone.md", "#there"]
    links = " ".join(f"[a\nlink]({each})" for each in good + bad)
    (scratch / "page.md").write_text(f"# Here\n{links} ![](gone.png) `[code](gone.md)`")
    assert [*broken_links(scratch / "page.md")] == [*bad, "gone.png"]


def test_every_page_is_linked_to():
    linked = {
        Path(os.path.normpath(file.parent / link.partition("#")[0]))
        for file in PAGES
        for link in links_and_anchors(file)[0]
    }
    assert [each.name for each in ROOT.glob("docs/**/*.md") if each not in linked] == []


def unknown_in(text, known):
    """Of the commands that it cites, those with a word or a flag that CARL doesn't have."""
    everywhere = {"--json", "--debug", "--help"}
    for cited in re.findall(r"(?:`|^(?:\$ )?)carl ([a-z][^`\n#|>;&\"']*)", text, re.MULTILINE):
        words = cited.partition(" -- ")[0].split()
        paths = (".".join(words[:length]) for length in (3, 2, 1))
        name = next((it for it in paths if it in {*OPERATIONS, *GROUPS, *outline.DOORS}), None)
        rest = words[name.count(".") + 1 :] if name else []
        flags = {flag for word in rest for flag in re.findall(r"^\[?(--[a-z][a-z0-9-]*)", word)}
        typed = f"carl {name}".replace(".", " ")
        if name in GROUPS:
            is_wrong = rest and re.fullmatch("[a-z]+", rest[0])
        else:
            is_wrong = not name or {f"{typed} {flag}" for flag in flags - everywhere} - known
        if is_wrong:
            yield cited


def test_cited_commands_and_flags_exist():
    known = commands.names()
    cited = "`carl run lst`, `carl run list --al`, `carl run list --all`\n$ carl trian --json"
    assert [*unknown_in(cited, known)] == ["run lst", "run list --al", "trian --json"]
    found = {it.name: [*unknown_in(it.read_text(encoding="utf-8"), known)] for it in MANUAL}
    assert {name: wrong for name, wrong in found.items() if wrong} == {}


def test_cited_codes_exist():
    listed = errors.catalogue(ROOT)
    codes = {code for area in listed["meanings"].values() for code in area}
    families = "|".join({code.split(".")[1] for code in codes})
    text = "\n".join(each.read_text(encoding="utf-8") for each in MANUAL)
    cited = {*re.findall(rf"`(carl\.(?:{families})\.[a-z_0-9]+)`", text)}
    assert len(cited) > 800
    assert cited - codes - {*listed["not_codes"]} == set()


def test_every_result_is_described():
    silent = {"mcp.serve"}
    typed = (name for name, entry in OPERATIONS.items() if entry.command and name not in silent)
    text = page("scripting.md")
    assert [name for name in typed if f"carl {name.replace('.', ' ')}" not in text] == []


def test_the_example_config_is_valid(scratch):
    example = re.search(r"```yaml\n(.*?)```", page("configuration.md"), re.DOTALL)[1]
    (scratch / "carl.yaml").write_text(example)
    assert load_config(scratch / "carl.yaml", [], scratch).name == "ticket-router"


def test_every_group_of_operations_has_a_summary():
    assert {name.rpartition(".")[0] for name in OPERATIONS} - {""} <= {*GROUPS, *OPERATIONS}
