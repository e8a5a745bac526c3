"""Skills: where they are found, what is loaded when, and what a broken one does."""

import codecs
import zipfile
from pathlib import Path

import pytest

from carl import call
from carl.agent.catalogue import tool_name
from carl.agent.skills import library
from carl.runtime.index import OPERATIONS
from carl_core.errors import CarlError
from tests import provider_server
from tests.chatting import Chat, last_result

TEXT = "---\nname: triage\ndescription: Sort the café's tickets.\n---\n\n# Steps\n\nRead one.\n"


@pytest.fixture
def own(tmp_path):
    return tmp_path / "state" / "skills"


def put(place, content=TEXT, folder="triage", file="SKILL.md"):
    (path := place / folder / file).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def scopes(done):
    return {each["name"]: each["scope"] for each in done.json}


def test_a_projects_skills_need_trust_and_then_come_first(carl, scratch, own):
    put(own)
    put(scratch / ".carl/skills", TEXT.replace("Read one", "Read two"))
    done = carl("skill", "list", "--json")
    assert scopes(done) == {"code": "built-in", "triage": "user"} and "isn't trusted" in done.err
    assert "Read one." in carl("skill", "load", "triage").out
    carl("trust", "acknowledge")
    assert scopes(carl("skill", "list", "--json"))["triage"] == "project"
    assert "Read two." in carl("skill", "load", "triage").out
    assert "Did you mean 'triage'" in carl("skill", "load", "triag").err


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace(": ", ":\N{NO-BREAK SPACE}"),
        TEXT.encode("cp1252"),
        "\n" + TEXT.replace("\n", "\r"),
        TEXT.replace("description: Sort the", "description: >\n  Sort the\n "),
        TEXT.replace("Sort the", "Sort\n  the"),
        TEXT.replace("name: triage", 'name: "triage"\nallowed-tools: Bash\nmetadata: {v: 1.0}'),
    ],
)
def test_however_it_was_saved(own, content):
    put(own, content)
    skill = library.available(None, pytest.fail)["triage"]
    assert (skill.description, skill.body) == ("Sort the café's tickets.", "# Steps\n\nRead one.")


def test_a_description_needs_no_quotes(own):
    put(own, TEXT.replace("Sort", "Use when: #3 says so. Sort"))
    assert library.available(None, pytest.fail)["triage"].description.startswith("Use when: #3 ")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# Steps\n", "front matter is missing"),
        ("---\nname: bad\n", "isn't closed"),
        ("---\nname: bad\n---\nGo.", "needs `description`"),
        ("---\nname: Bad One\ndescription: x\n---\nGo.", "can't be a skill's name"),
        ("---\nname: bad\ndescription: x\nname: b\n---\nGo.", "line 4: 'name' is given twice"),
        ("---\nname: bad\ndescription: x\n---\n", "no instructions"),
        (b"\0\1\2" * 50, "not plain text"),
        pytest.param(TEXT + "x" * 300_000, "over 256 KiB", id="large"),
    ],
)
def test_a_broken_skill_is_named_and_the_others_load(own, content, cause):
    file, warnings = put(own, content, "bad"), []
    put(own)
    assert [*library.available(None, warnings.append)] == ["code", "triage"]
    (warning,) = warnings
    assert str(file) in warning.message and cause in warning.message and warning.hint


def test_misplaced_skills_are_told_of(carl, own):
    put(own, folder="one", file="SKILL.md.txt")
    put(own, folder=".")
    put(own, folder="other-name")
    done = carl("skill", "list", "--json")
    assert "triage" in scopes(done)
    for cause in ("Rename SKILL.md.txt", "no folder of its own", "is loaded as 'triage'"):
        assert cause in done.err


def test_its_files_load_on_demand_and_no_link_leads_out(carl, agent, own, tmp_path):
    folder = put(tmp_path / "dotfiles").parent
    own.mkdir(parents=True)
    (own / "triage").symlink_to(folder)
    put(folder, "Billing first.\n", "references", "queues.md")
    (tmp_path / "diary").write_text("private")
    (folder / "out.md").symlink_to(tmp_path / "diary")
    (folder / "in.md").symlink_to("references/queues.md")
    (folder / ".env").write_text("private")
    bot = agent(can=["skill.load"])
    assert bot.call("skill.load", name="triage")["files"] == ["in.md", "references/queues.md"]
    assert bot.call("skill.load", name="triage", file="in.md")["text"] == "Billing first.\n"
    for name in ("out.md", "../../diary", tmp_path / "diary", ".env"):
        done = carl("skill", "load", "triage", "--file", name)
        assert done.code == 3 and not done.out
    missing = carl("skill", "load", "triage", "--file", "references/queue.md")
    assert "Did you mean references/queues.md" in missing.err


def test_a_projects_skill_is_no_link_to_where_an_agent_writes(carl, scratch):
    (scratch / ".carl/skills").mkdir(parents=True)
    (scratch / ".carl/skills/triage").symlink_to(put(scratch / "notes").parent)
    carl("trust", "acknowledge")
    done = carl("skill", "list", "--json")
    assert "triage" not in scopes(done) and "through a link" in done.err


def test_a_skill_gives_no_rights(agent, own):
    put(own, TEXT.replace("name:", "allowed-tools: file.write file_write\nname:"))
    bot = agent(can=["skill.load"])
    bot.call("skill.load", name="triage")
    with pytest.raises(CarlError, match=r"may not call file\.write"):
        bot.call("file.write", path="a", text="b")


def test_the_model_gets_the_body_only_when_it_asks(provider, own):
    put(own)
    call("trust.acknowledge")
    provider.script(
        provider_server.call("skill_load", {"name": "triage"}), provider_server.say(".")
    )
    Chat()()
    first, second = provider.requests
    assert "- triage: Sort the caf" in str(first) and "- code: Change code" in str(first)
    assert "Read one." not in str(first) and "code_start()" not in str(second)
    assert last_result(provider)["text"] == "# Steps\n\nRead one."


def test_the_code_tools_come_with_their_skill(provider):
    call("trust.acknowledge")
    provider.script(
        provider_server.call("find_tools", {"query": "edit code in a copy"}),
        provider_server.call("skill_load", {"name": "code"}),
        provider_server.call("find_tools", {"query": "code_edit"}),
        provider_server.say("."),
    )
    Chat()()
    _, searched, loaded, _ = provider.requests
    assert "file_edit" in str(searched) and "code_" not in str(searched)
    assert "code_discard" in str(loaded)
    assert [each["name"] for each in last_result(provider)] == ["code_edit"]


def test_an_agent_that_only_reads_is_not_offered_code_work(provider, own):
    put(own)
    provider.script(provider_server.say("."))
    Chat()()
    assert "- triage:" in str(provider.requests) and "- code:" not in str(provider.requests)


def test_the_listing_has_a_limit(own):
    for number in range(20):
        put(own, f"---\nname: s{number}\ndescription: {'x' * 1000}\n---\nGo.", f"s{number}")
    listing = library.listing(library.available(None, pytest.fail))
    assert len(listing) < 8500 and listing.endswith("skill_list shows 13 more.")


def test_the_code_skill_names_the_tools_that_there_are():
    body = library.available(None, pytest.fail)["code"].body
    named = {word.partition("(")[0] for word in body.split("`") if word.startswith("code_")}
    assert len(named) == 8 and named <= set(map(tool_name, OPERATIONS))


@pytest.mark.slow
def test_the_wheel_holds_the_code_skill_and_the_manual(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    builder = WheelBuilder(str(Path(__file__).parents[1]))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    assert "carl/agent/skills/builtin/code/SKILL.md" in zipfile.ZipFile(wheel).namelist()
    assert "carl_docs/configuration.md" in zipfile.ZipFile(wheel).namelist()
