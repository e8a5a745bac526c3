"""`carl file`: inside the project, whatever the size or the encoding, and with no secret shown."""

import codecs
import json
import os
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from carl import call
from carl.agent.files import confinement, decoding, replacing, searching, walking, writing
from carl.runtime.access.policy import store
from carl_core.errors import CarlError, Refused

KEY = "hf_" + "AbCdEfGhIj" * 4
PEM = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBg\nkqhkiG9w0BAQEF\n-----END PRIVATE KEY-----"


def put(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def failure(function, name, /, **arguments):
    with pytest.raises(CarlError) as raised:
        function(name, **arguments)
    return raised.value


def paths(result):
    return [each["path"] for each in result.get("files", result.get("matches"))]


def forbid(pattern):
    rule = 'forbid (principal is Agent, action == Action::"read", resource)'
    rule += f' when {{ resource.relative like "{pattern}" }};'
    put({"../rules.cedar": f"{store.default().text}\n{rule}"})
    call("ledger.policy.set", file="../rules.cedar")


@pytest.fixture
def outside(scratch):
    put({"../outside/private.txt": "canary\n", "sub/mine.txt": "mine\n"})
    folder = scratch.parent / "outside"
    Path("link.txt").symlink_to(folder / "private.txt")
    Path("linked").symlink_to(folder)
    Path("dangling").symlink_to(folder / "new.txt")
    Path("inner").symlink_to("sub/mine.txt")
    yield folder
    assert {each.name: each.read_text() for each in folder.iterdir()} == {"private.txt": "canary\n"}


def test_the_commands_work_together(carl):
    assert "Wrote" in carl("file", "write", "a/[b].txt", "--text", "[red]one\ntwo\x1b[2J\n").out
    edited = carl("file", "edit", "a/[b].txt", "--old", "one", "--new", "1").out
    assert "-[red]one\n+[red]1\n" in edited and "\x1b" not in edited
    assert carl("file", "read", "a/[b].txt", "--lines", 1).out.startswith("1  [red]1\n[… go on")
    assert carl("file", "search", "TWO").out == "No matches.\n"
    assert carl("file", "search", "two").out.startswith("a/[b].txt:2: two")
    assert carl("file", "list", "--json").json["files"] == [{"path": "a/[b].txt", "size": 15}]
    assert carl("file", "read", "../x").code == 3
    assert "Did you mean a/[b].txt?" in carl("file", "read", "a/b.txt").err


@pytest.mark.parametrize("who", ["person", "agent"])
def test_every_way_out_is_refused_and_never_put_to_approval(who, agent, outside):
    run = agent(approve=True).call if who == "agent" else call
    more = {"file.edit": {"old": "canary", "new": "x"}, "file.search": {"pattern": "canary"}}
    more |= {"file.write": {"text": "x", "force": True}, "file.read": {}, "file.list": {}}
    ways = ["../outside/private.txt", str(outside / "private.txt"), "link.txt", "dangling"]
    ways += ["linked/new/x", "inner", "none/../../outside/private.txt"]
    tries = [(name, {"path": way, **rest}) for name, rest in more.items() for way in ways]
    globs = [f"{outside}/*", "../**/*.txt", "linked/*", "*/../../*", "{..,a}/*", "~/*", "/*"]
    tries += [("file.list", {"glob": glob}) for glob in globs]
    tries += [("file.search", {"pattern": "canary", key: globs[0]}) for key in ("path", "glob")]
    errors = [failure(run, name, **arguments) for name, arguments in tries]
    assert {(each.code, each.exit_code) for each in errors} == {
        ("carl.file.outside", 3),
        ("carl.file.link", 3),
    }
    assert paths(listed := run("file.list")) == ["sub/mine.txt"]
    assert listed["notes"] == [
        "Left out, as links, which are never followed: dangling, inner, link.txt and 1 more."
    ]
    assert run("file.search", pattern="canary")["matches"] == []


@pytest.mark.parametrize(
    ("module", "step", "name", "arguments"),
    [
        (confinement, "open_regular", "file.read", {"path": "sub/private.txt"}),
        (confinement, "open_regular", "file.search", {"pattern": "canary", "path": "sub"}),
        (walking, "_scan", "file.list", {"path": "sub"}),
        (writing, "write_out", "file.write", {"path": "sub/new.txt", "text": "x"}),
        (writing, "write_out", "file.edit", {"path": "sub/private.txt", "old": "m", "new": "x"}),
    ],
)
def test_a_link_swapped_in_at_the_last_moment(outside, monkeypatch, module, step, name, arguments):
    Path("sub/mine.txt").rename("sub/private.txt")
    original = getattr(module, step)

    def swapped(*given, **named):
        Path("sub").rename("was")
        Path("sub").symlink_to(outside)
        return original(*given, **named)

    monkeypatch.setattr(module, step, swapped)
    assert failure(call, name, **arguments).code == "carl.file.link"


def test_paths_start_at_the_working_folder_and_may_come_by_a_link_above(scratch, monkeypatch):
    put({"carl.yaml": "a: 1\n", "sub/~$x.txt": "x"})
    (scratch.parent / "alias").symlink_to(scratch)
    monkeypatch.chdir("sub")
    assert paths(call("file.list", path="..")) == ["../carl.yaml", "~$x.txt"]
    assert call("file.read", path=scratch.parent / "alias/carl.yaml")["path"] == "../carl.yaml"
    assert call("file.read", path="~$x.txt")["text"] == "x"


def test_what_a_walk_leaves_out(agent):
    hidden = [".env", "k/server.PEM", ".ssh/config", ".git/config", "env/pyvenv.cfg", "env/a.py"]
    put(dict.fromkeys([*hidden, ".carl/runs/1/log", "data/test.csv", "data/train.csv"], "needle"))
    os.mkfifo("pipe")
    bot = agent()
    assert paths(bot.call("file.search", pattern="needle")) == ["data/test.csv", "data/train.csv"]
    assert paths(bot.call("file.search", pattern="needle", glob=".env")) == []
    assert paths(bot.call("file.list", path=".carl/runs")) == [".carl/runs/1/log"]
    assert bot.call("file.read", path=".carl/runs/1/log")["text"] == "needle"
    assert failure(bot.call, "file.read", path="pipe").exit_code == 2
    for name, more in {"file.read": {}, "file.search": {"pattern": "n"}}.items():
        assert failure(bot.call, name, path=".env", **more).code == "carl.approval.required"
    for path in (".env", ".carl/hooks.toml", ".git/hooks/pre-commit"):
        assert failure(bot.call, "file.write", path=path, text="").code == "carl.policy.denied"
    forbid("data/test*")
    found = bot.call("file.search", pattern="needle")
    assert paths(found) == paths(bot.call("file.list")) == ["data/train.csv"]
    assert "Left out, as withheld by the policy: 1." in found["notes"]
    edit = {"path": "data/test.csv", "old": "needle", "new": "x"}
    assert failure(bot.call, "file.edit", **edit).code == "carl.policy.denied"


def test_globs(scratch):
    put(dict.fromkeys(["a.py", "d/b.py", "d/e/c.py", "d/r.csv", "d/e/r.json"], ""))
    expected = {
        "*.py": ["a.py", "d/b.py", "d/e/c.py"],
        "./*.py": ["a.py"],
        "d/*.py": ["d/b.py"],
        "**/e/*.py": ["d/e/c.py"],
        "*.{csv,json}": ["d/e/r.json", "d/r.csv"],
        f"{scratch}/d/**/*.py": ["d/b.py", "d/e/c.py"],
        "d/e/": ["d/e/c.py", "d/e/r.json"],
        "**/" * 100 + "*a" * 50: [],
    }
    assert {glob: paths(call("file.list", glob=glob)) for glob in expected} == expected
    assert paths(call("file.list", path="d/*.csv")) == ["d/r.csv"]


def test_a_crowded_folder_leaves_room_for_the_others():
    put({f"a/{n}.png": "" for n in range(400)} | {"z/deep/reward.py": ""})
    listed = call("file.list")
    assert "z/deep/reward.py" in paths(listed) and not listed["complete"]
    assert "150 of 401 files. The rest are in a/ (251)" in listed["notes"][0]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.lists(st.sampled_from(["a", "é", "\n", "\r\n", f" {KEY} "]), max_size=40), st.data())
def test_lines_are_the_same_wherever_blocks_end(monkeypatch, pieces, data):
    monkeypatch.setattr(decoding, "BLOCK", 64)
    monkeypatch.setattr(decoding, "MARGIN", 64)
    monkeypatch.setattr(decoding.redaction, "_spellings", ())
    put({"f": (text := "".join(pieces) + "a")})
    lines = text.replace("\r", "").replace(KEY, "[secret]").splitlines(keepends=True)
    start = data.draw(st.integers(1, len(lines)))
    read = call("file.read", path="f", start=start, lines=3)
    assert read["text"] == "".join(lines[start - 1 : start + 2])
    assert read["next"] == (start + 3 if start + 3 <= len(lines) else None)
    found = [each["line"] for each in call("file.search", pattern="a")["matches"]]
    assert found == [number for number, line in enumerate(lines, 1) if "a" in line]
    error = failure(call, "file.read", path="f", start=len(lines) + 1)
    assert f"only {len(lines)} line" in error.message


def test_a_large_file_and_a_huge_line_are_streamed():
    put({"rows.csv": b"a,b\n" * 8_000_000 + b"last\n", "one.json": b"-" * 30_000_000 + b"\nz"})
    call("file.read", path="rows.csv")
    tracemalloc.start()
    last, long = (
        call("file.read", path="rows.csv", start=8_000_001),
        call("file.read", path="one.json"),
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (last["text"], last["next"]) == ("last\n", None) and peak < 15_000_000
    assert long["text"] == "-" * 2000 + " [… cut]\n" and "Lines cut" in long["notes"][0]
    assert call("file.read", path="one.json", start=long["next"])["text"] == "z"
    put({"one.json": b"-" * 1_310_717 + b"needle" + b"-" * 1000})
    (match,) = call("file.search", pattern="needle", path="one.json")["matches"]
    assert match == {"path": "one.json", "line": 1, "text": f"…{'-' * 50}needle{'-' * 144}…"}


def test_what_is_not_utf8_text_is_said_plainly():
    put({"w": "café\n".encode("cp1252"), "u": "café\n".encode("utf-16"), "e": "", "b": b"caf\0\1"})
    put({"p": b"%PDF-1.7", "s": "café é".encode() + b"\xff\0"})
    for name, said in {"w": "Windows-1252", "u": "UTF-16", "s": "not UTF-8"}.items():
        read = call("file.read", path=name)
        assert read["text"].startswith("café") and said in read["notes"][0]
    assert call("file.read", path="e")["notes"] == ["The file is empty."]
    assert "binary" in failure(call, "file.read", path="b").message
    assert "context ingest" in failure(call, "file.read", path="p").hint
    found = call("file.search", pattern="café")
    assert paths(found) == ["s", "u", "w"] and found["notes"] == ["Left out, as binary: b, p."]


def test_a_search_is_bounded_and_says_so(monkeypatch):
    put({"a": "x.y\n" * 100, "b": "xzy\n", "slow": "a" * 60 + "!\n"})
    found = call("file.search", pattern="x.y", regex=True)
    assert paths(found) == ["a"] * 10 + ["b"] and found["notes"] == ["There are more matches in a."]
    found = call("file.search", pattern="x.y", path="a")
    assert (len(found["matches"]), found["complete"]) == (50, False)
    assert "pass `regex`" in call("file.search", pattern="x|y")["notes"][0]
    for pattern in (
        "(",
        "",
        "(?R)",
        "(a{60000}){60000}",
        "((a{999}b){999}b){999}",
        "(?x)a{1#\n000}",
    ):
        error = failure(call, "file.search", pattern=pattern, regex=True)
        assert error.code == "carl.file.bad_pattern"
    monkeypatch.setattr(searching, "SECONDS", 0.1)
    found = call("file.search", pattern="^(a|aa)+$", regex=True, path="slow")
    assert not found["complete"] and "Stopped after 0.1 s, in slow" in found["notes"][0]


def test_no_guess_at_a_secret_is_confirmed(agent):
    put({"c.py": f"KEY={KEY}\n{PEM}\nlast\n"})
    bot = agent()

    def answers(start):
        patterns = [f"KEY={start}", f"KEY=(?!{start})", f"(?<={start})."]
        found = [bot.call("file.search", pattern=each, regex=True) for each in patterns]
        return found, failure(bot.call, "file.edit", path="c.py", old=f"={start}", new="x").hint

    assert answers("hf_AbC") == answers("hf_XyZ")
    assert bot.call("file.read", path="c.py", start=3)["text"] == "\n\n\nlast\n"
    assert bot.call("file.search", pattern="MIIE")["matches"] == []


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        ("utf-8", b""),
        ("utf-8", codecs.BOM_UTF8),
        ("utf-16-be", codecs.BOM_UTF16_BE),
        ("cp1252", b""),
    ],
)
def test_an_edit_changes_nothing_else(encoding, mark, ending):
    def saved(text):
        return mark + text.replace("\n", ending).encode(encoding)

    put({"f": saved("1\n2\n3\n4\ncafé\nb\nend")})
    Path("f").chmod(0o750)
    result = call("file.edit", path="f", old="café\nb", new="thé\nnew\nb")
    assert Path("f").read_bytes() == saved("1\n2\n3\n4\nthé\nnew\nb\nend")
    assert result["diff"] == "@@ -3,5 +3,6 @@\n 3\n 4\n-café\n+thé\n+new\n b\n end"
    assert Path("f").stat().st_mode & 0o777 == 0o750 and [*Path().iterdir()] == [Path("f")]


def test_an_edit_that_cant_be_made_says_why_and_loses_nothing(monkeypatch):
    before = b"train:\n  lr: 1e-4\n  steps: 10\neval:\n  steps: 10 # \xe9\x81\n"
    put({"f": before})

    def why(old, new="x"):
        error = failure(call, "file.edit", path="f", old=old, new=new)
        assert Path("f").read_bytes() == before
        return f"{error.message} {error.hint}"

    assert "2 times, at line 3, 5" in why("steps: 10")
    assert why("lr:  1e-4\nsteps").endswith("at line 2, is:\n  lr: 1e-4\n  steps: 10")
    assert "copy the text exactly" in why("zzz") and "is empty" in why("")
    assert "has no" in why("train", "日本")
    Path("f").chmod(0o444)
    assert "read-only" in why("train")
    Path("f").chmod(0o644)
    call("file.edit", path="f", old="train", new="t")
    assert Path("f").read_bytes() == before.replace(b"train", b"t")
    monkeypatch.setattr(replacing, "diff", lambda *texts: put({"f": "someone else's"}))
    assert failure(call, "file.edit", path="f", old="lr", new="x").code == "carl.file.changed"
    assert Path("f").read_text() == "someone else's"


def test_a_mask_never_takes_a_secrets_place(agent):
    text = f"a = 1\r\n{PEM}\nkey = '{KEY}'\nurl = 'https://h/?token=opensesame'\nb = 2\n"
    put({"c.py": text})
    bot = agent()
    shown = bot.call("file.read", path="c.py")["text"]
    whole = {"old": shown, "new": shown.replace("1", "3").replace("2", "4")}
    for name, arguments in [
        ("file.edit", whole),
        ("file.edit", {"old": "ret]'\nurl", "new": "x'\nurl"}),
        ("file.edit", {"old": "?token=", "new": "?other="}),
        ("file.write", {"text": shown, "force": True}),
    ]:
        assert isinstance(failure(bot.call, name, path="c.py", **arguments), Refused)
    done = bot.call("file.edit", path="c.py", old=shown, new=shown.replace("b = 2", "b = 4"))
    assert Path("c.py").read_bytes() == text.replace("b = 2", "b = 4").encode()
    assert "opensesame" not in done["diff"]
    bot.call("file.edit", path="c.py", old="key = '[secret]'", new="key = None")
    assert "\nkey = None\nurl" in Path("c.py").read_text()


def test_a_write_replaces_only_when_told_to():
    assert not call("file.write", path="d/f", text="one")["replaced"]
    assert "force" in failure(call, "file.write", path="d/f", text="two").hint
    assert failure(call, "file.write", path="d", text="", force=True).code == "carl.file.is_folder"
    assert Path("d/f").read_text() == "one"
    assert call("file.write", path="d/f", text="[secret]", force=True)["replaced"]
    assert Path("d/f").read_text() == "[secret]"


def test_a_claim_about_what_was_written_holds(agent):
    put({"notes.md": "old\n", "other.md": "same\n"})
    bot = agent()
    bot.call("file.write", path="report.md", text="It helped.\n")
    bot.call("file.edit", path="notes.md", old="old", new="new")
    steps = [each["id"] for each in bot.call("trace.list") if each["action"].startswith("file.")]

    def holds(*files):
        claim = {"done": True, "evidence": steps, "files": files}
        return bot.call("claim.check", claim=json.dumps(claim))["ok"]

    assert holds("report.md", "notes.md") and not holds("other.md")
