"""The ledger's commands, as a user runs them."""

import json
import re
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from carl import CarlError, call
from carl.runtime.keys import key_file, signing_key
from carl.runtime.ledger import layout, lines, store
from carl_core.steps import Step, new_id


def step(**fields):
    usual = {"id": new_id(), "chain": "one", "actor": "person:ada", "action": "export"}
    return Step(**usual | {"time": 1.5, "duration": 0.25, "outcome": "ok"} | fields)


def add(count=1, **fields):
    return [store.append(step(**fields)) for _ in range(count)]


def chain_files():
    return sorted(layout.folder().glob("chain*.jsonl"))


def all_lines():
    return b"".join(path.read_bytes() for path in chain_files()).splitlines(keepends=True)


def verdict(finished):
    return finished.code, finished.json["first_bad"], finished.json["reason"]


def warned(finished):
    return [code.removeprefix("carl.ledger.") for code in finished.warning_codes]


@pytest.fixture
def small_files(monkeypatch):
    """Three blocks to a file."""
    monkeypatch.setattr(store, "ROTATE_BYTES", 2100)


@pytest.fixture
def elsewhere(monkeypatch, tmp_path):
    def move():
        monkeypatch.setenv("CARL_HOME", str(tmp_path / "other"))
        return tmp_path / "other"

    return move


def test_an_empty_ledger_is_intact_and_looking_makes_nothing(carl):
    found = carl("ledger", "verify", "--json")
    assert (verdict(found), found.json["ok"], found.json["blocks"]) == ((0, None, None), True, 0)
    status = carl("ledger", "status", "--json").json
    assert (status["blocks"], status["key"], status["warnings"]) == (0, None, [])
    assert carl("ledger", "show", "--json").json == []
    assert all(carl("ledger", verb).code == 0 for verb in ("status", "show", "verify"))
    assert not layout.folder().exists() and not key_file("ledger").exists()


def test_a_block_holds_the_whole_step_in_private_files(carl, small_files):
    taken = step(input={"text": "naïve\n\ud800", "n": [1.5, None]}, details={"effects": ["write"]})
    block = store.append(taken)
    add(6)
    assert block["step"] == taken.to_dict()
    assert carl("ledger", "show", "1", "--json").json == block | {"signed": True}
    assert [json.loads(line)["number"] for line in all_lines()] == [1, 2, 3, 4, 5, 6, 7]
    status = carl("ledger", "status", "--json").json
    assert (status["blocks"], status["files"], status["warnings"]) == (7, 3, [])
    assert status["bytes"] == sum(map(len, all_lines()))
    assert status["head"] == carl("ledger", "verify", "--json").json["head"]
    files = [*layout.folder().iterdir(), *key_file("ledger").parent.iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert stat.S_IMODE(layout.folder().stat().st_mode) == 0o700


def test_files_rotate_before_ten_megabytes(carl):
    add(11, output="x" * 990_000)
    full, current = chain_files()
    assert 9_000_000 < full.stat().st_size <= 10_000_000 and current.name == "chain.jsonl"
    assert carl("ledger", "verify", "--json").json["head"].startswith("11:")
    assert carl("ledger", "show", "10", "--json").json["signed"]
    with pytest.raises(CarlError, match="a block holds"):
        add(output="x" * lines.LONGEST)


def test_appending_and_listing_leave_older_files_unread(carl, small_files, monkeypatch):
    add(10)
    opened, real = [], Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened.append(p.name) or real(p, *a, **k))
    add()
    assert len(carl("ledger", "show", "--limit", "3", "--json").json) == 3
    assert [name for name in opened if name.startswith("chain-")] == ["chain-000003.jsonl"]


def test_show_finds_and_filters(carl, small_files):
    first = store.append(step(id="abcdef0000000001", actor="agent:bot", action="data.curate"))
    store.append(step(id="abcdef0000000002", actor="agent:bot", outcome="denied"))
    add(5, input="agent:bot denied abcdef0000000001")

    def shown(*words):
        found = carl("ledger", "show", *words, "--json").json
        if isinstance(found, list):
            return [block["number"] for block in found]
        return found["error"]["code"] if "error" in found else found["number"]

    assert shown("--limit", "4") == [4, 5, 6, 7]
    assert shown("--actor", "agent") == shown("--actor", "bot") == [1, 2]
    assert shown("--actor", "agent:bot", "--outcome", "denied") == [2]
    assert shown("--action", "data.*") == shown("--action", "data curate") == [1]
    assert (shown("last"), shown("last", "--actor", "bot"), shown("3")) == (7, 2, 3)
    assert shown(first["hash"][:12]) == shown("abcdef0000000001") == 1
    assert shown("abcdef0") == "carl.ledger.ambiguous"
    assert {shown(each) for each in ("8", "0", "", "é", "9" * 5000)} == {"carl.ledger.not_found"}
    assert shown("--limit", "0") == shown("--outcome", "fine") == "carl.usage.invalid"


def test_show_keeps_text_as_text_and_marks_what_is_damaged(carl):
    add(action="[red]a\x1b[2J\n9 forged", input={"note": "\x9b31m\u202e"})
    add()
    (file,) = chain_files()
    file.write_bytes(file.read_bytes().replace(b'"export"', b"[1]") + b"junk\n")
    listed, one = carl("ledger", "show"), carl("ledger", "show", "1")
    assert not re.search("[\x1b\x9b\u202e]", listed.out + one.out)
    _, first, second = listed.out.splitlines()
    assert r"[red]a\x1b[2J\n9 forged" in first and "bad signature" not in first
    assert "bad signature" in second and "Unreadable lines were left out: 1" in listed.err
    assert warned(carl("ledger", "status", "--json")) == ["tail_mismatch"]
    assert "broken at block 2" in carl("ledger", "verify").out


def test_an_agent_sees_its_own_blocks_and_cannot_export(agent, scratch):
    bot = agent(can=["*"])
    (theirs,) = add(input=bot.session)
    (own,) = add(chain=bot.session)
    assert [block["number"] for block in bot.call("ledger.show")] == [own["number"]]
    for reference in (str(theirs["number"]), theirs["hash"], theirs["step"]["id"]):
        with pytest.raises(CarlError, match="no block"):
            bot.call("ledger.show", block=reference)
    assert bot.call("ledger.verify")["ok"]
    (scratch / "copy").mkdir()
    (scratch / "copy" / "chain.jsonl").symlink_to(layout.folder() / "chain.jsonl")
    for name, arguments in [
        ("ledger.export", {"output": "all.jsonl"}),
        ("ledger.verify", {"file": str(layout.folder())}),
        ("ledger.verify", {"file": "copy"}),
        ("ledger.verify", {"key": str(key_file("ledger"))}),
    ]:
        with pytest.raises(CarlError) as refused:
            bot.call(name, **arguments)
        assert refused.value.exit_code == 3
    assert not (scratch / "all.jsonl").exists()


def test_an_export_verifies_on_another_machine(carl, small_files, elsewhere, scratch):
    add(4)
    Path("early.json").write_text(carl("ledger", "status", "--json").out)
    add(4)
    shutil.copytree(layout.folder(), "copied")
    made = carl("ledger", "export", "out/audit.jsonl", "--json")
    Path("made.json").write_text(made.out)
    export, key, head = Path("out/audit.jsonl"), made.json["key"], made.json["head"]
    assert export.read_bytes() == b"".join(all_lines()[:8])
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").iterdir()} == {0o600}
    later = carl("ledger", "status", "--json").json["head"]
    signed = Path(made.json["head_file"]).read_text()
    Path("pretty.json").write_text(json.dumps(json.loads(signed), indent=2))
    state = elsewhere()

    def verify(*words, file=export):
        return carl("ledger", "verify", file, *words, "--json")

    keys = [key, key.upper(), made.json["key_file"], "made.json", "early.json", key, key]
    heads = [head, head[2:], made.json["head_file"], "made.json", "early.json", "pretty.json"]
    for one, other in zip(keys, [*heads, signed], strict=True):
        found = verify("--key", one, "--head", other)
        assert (found.code, found.json["blocks"], warned(found)) == (0, 8, [])
        assert (found.json["key_from"], found.json["kept_head_found"]) == ("given", True)
    assert verify("--key", key, "--head", head, file="copied").json["blocks"] == 8
    assert warned(verify("--key", key, file="copied/chain.jsonl")) == ["no_head", "later_file"]
    assert (verify().json["key_from"], warned(verify())) == ("itself", ["own_key"])
    assert verdict(verify("--key", "ab" * 32)) == (3, 1, "other_key")
    assert verdict(verify("--head", signed.replace(":8,", ":7,"))) == (3, 9, "head_forged")
    assert warned(verify("--key", key, "--head", later)) == ["newer_head"]

    export.write_bytes(b"".join(export.read_bytes().splitlines(keepends=True)[:6]))
    assert verdict(verify("--key", key, "--head", "early.json")) == (3, 7, "cut")
    Path(made.json["head_file"]).unlink()
    assert verdict(verify("--key", key, "--head", head)) == (3, 7, "cut")
    assert verdict(verify("--key", key, "--head", head[2:])) == (3, 7, "head_not_found")
    assert warned(verify("--key", key)) == ["no_head"]
    export.write_bytes(export.read_bytes()[:-1])
    assert verdict(verify("--key", key)) == (3, 6, "cut")
    assert not (state / "keys").exists() and not (state / "ledger").exists()


def test_a_kept_head_catches_a_rewrite_by_the_holder_of_the_key(carl):
    add(3)
    kept = carl("ledger", "status", "--json").json["head"]
    add(2)
    assert carl("ledger", "verify", "--head", kept).code == 0
    shutil.rmtree(layout.folder())
    layout.public_key_file().unlink()
    add(6)
    assert carl("ledger", "verify").code == 0
    found = carl("ledger", "verify", "--head", kept, "--json")
    assert (verdict(found), found.json["kept_head_found"]) == ((3, 3, "rewritten"), False)


@pytest.mark.parametrize("lost", ["chain.jsonl", "head.json"])
def test_an_export_carries_damage_along(carl, elsewhere, lost):
    add(2)
    (layout.folder() / lost).unlink()
    first_bad = carl("ledger", "verify", "--json").json["first_bad"]
    made = carl("ledger", "export", "--json")
    assert (made.code, made.json["ok"], made.json["first_bad"]) == (0, False, first_bad)
    elsewhere()
    assert verdict(carl("ledger", "verify", "ledger.jsonl", "--json"))[:2] == (3, first_bad)


def test_export_replaces_nothing_unasked(carl):
    add()
    Path("a.jsonl.key").write_text("mine")
    Path("folder").mkdir()
    assert carl("ledger", "export", "a.jsonl", "--json").error["code"].endswith("output_exists")
    assert Path("a.jsonl.key").read_text() == "mine" and not Path("a.jsonl").exists()
    for output in ("folder", "/", layout.folder() / "chain.jsonl", key_file("ledger")):
        refused = carl("ledger", "export", output, "--force", "--json")
        assert refused.error["code"] == "carl.ledger.bad_output"
    assert "carl ledger verify" in carl("ledger", "export", "a.jsonl", "--force").out
    assert carl("ledger", "verify", "a.jsonl", "--key", "a.jsonl.key").code == 0


def test_bad_input_is_named(carl):
    add()
    Path("junk").write_bytes(b"\xff\0" * lines.LONGEST)
    secret = key_file("ledger").read_text()
    for flag in ("key", "head"):
        for value in ("abc", "", "junk", ".", "{", '{"key": 1}', "x" * 999, secret):
            with pytest.raises(CarlError) as refused:
                call("ledger.verify", **{flag: value})
            assert (refused.value.exit_code, refused.value.code) == (2, f"carl.ledger.bad_{flag}")
            assert secret.splitlines()[1] not in refused.value.message
    for file in ("nothing", "."):
        assert carl("ledger", "verify", file, "--json").error["code"] == "carl.ledger.not_found"
    assert verdict(carl("ledger", "verify", "junk", "--json")) == (3, 1, "unreadable")


def test_a_newer_format_is_not_called_tampering_or_written_over(carl, monkeypatch):
    add()
    with monkeypatch.context() as newer:
        newer.setattr(lines, "FORMAT", 2)
        head = lines.head_line(lines.EMPTY, signing_key("ledger"))
    (layout.folder() / "head.json").write_bytes(head)
    assert carl("ledger", "verify", "--json").error["code"] == "carl.format.too_new"
    with pytest.raises(CarlError, match="format 2"):
        store.check_writable()


def test_the_recipe_in_the_manual_verifies_an_export(carl, small_files):
    manual = (Path(__file__).parent.parent / "docs" / "ledger.md").read_text("utf-8")
    recipe = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    assert len(list(filter(None, recipe.splitlines()))) <= 10 and "carl" not in recipe
    add(5, input={"a": 1, "signature": "é"})
    made = carl("ledger", "export", "--json").json
    good = Path("ledger.jsonl").read_bytes().splitlines(keepends=True)

    def passes(chain):
        Path("tried").write_bytes(b"".join(chain))
        command = [sys.executable, "-c", recipe, "tried", made["key"], made["head"]]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert passes(good)
    edited = [good[0].replace(b"ada", b"eve"), *good[1:]]
    assert not any(map(passes, [edited, good[:-1], good[:2] + good[3:]]))


@pytest.mark.slow
def test_the_benchmark_runs_on_a_short_chain(monkeypatch):
    from benchmarks import ledger

    monkeypatch.setattr(store, "ROTATE_BYTES", 50_000)
    assert "| at 200 blocks |" in ledger.table(ledger.measure(200, appends=10))
