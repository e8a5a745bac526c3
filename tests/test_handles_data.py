"""`carl handle` on files and bytes."""

import base64
import gzip
import hashlib
import io
import json
import os
import time
from pathlib import Path

import pytest

from carl import CarlError, call
from carl.handles.data import deriving, opening, safe_files
from carl.runtime import trace
from carl.runtime.operation import Context

MB = 1 << 20


def opened(data, by=call, name="data.bin"):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return by("handle.open", source=name)["handle"]


def code_of(function, name, /, **arguments):
    with pytest.raises(CarlError) as caught:
        function(name, **arguments)
    return caught.value.code


def stored():
    return list(opening.folder().iterdir())


def test_a_session_at_the_terminal(carl):
    Path("a.txt").write_text("".join(f"[b]line {n}\x1b\n" for n in range(30)))
    handle = carl("handle", "open", "a.txt").out.strip()
    assert carl("handle", "head", handle[:12], "--lines", 1).out == "[b]line 0\\x1b\n"
    assert len(carl("handle", "tail", "last").out.splitlines()) == 10
    assert carl("handle", "read", handle, "--start", 3, "--length", 4).out == "line\n"
    packed = carl("handle", "gzip", handle).out.strip()
    assert "gzip" in carl("handle", "describe", packed).out
    assert carl("handle", "write", packed, "a.gz").code == 0
    assert gzip.decompress(Path("a.gz").read_bytes()) == Path("a.txt").read_bytes()
    carl("handle", "gunzip", packed)
    expected = hashlib.sha256(Path("a.txt").read_bytes()).hexdigest()
    assert carl("handle", "digest", "last").out.strip() == expected
    assert carl("handle", "revoke", handle).code == 0
    assert handle[:13] not in carl("handle", "list").out
    assert handle[:13] in carl("handle", "list", "--all").out
    refused = carl("handle", "read", handle, "--json")
    assert (refused.code, refused.error["code"]) == (3, "carl.handle.revoked")
    assert Path("a.txt").exists()
    assert trace.steps(action="vault.use")[-1].outcome == "denied"


def test_a_list_fits_a_narrow_terminal_and_names_the_agent(carl, agent, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    opened("rows", agent("helper").call, "train.jsonl")
    _, row = carl("handle", "list").out.splitlines()
    assert len(row) <= 80 and row.split()[-2:] == ["agent:helper", "train.jsonl"]
    assert carl("handle", "read", row.split()[0]).out == "rows\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_numbers_that_are_not_finite_are_kept_as_text(carl, encoding):
    handle = opened('[NaN, -Infinity, 1e999, 0.5, null, "é"]'.encode(encoding))
    read = carl("handle", "read", handle, "--format", "json", "--json")
    assert read.json["value"] == ["NaN", "-Infinity", "1e999", 0.5, None, "é"]
    assert "aren't finite" in read.err


def test_writing_makes_missing_folders_where_the_policy_allows(agent):
    bot = agent()
    handle = opened("rows", bot.call)
    bot.call("handle.write", handle=handle, file="new/dir/x.txt")
    assert Path("new/dir/x.txt").read_text() == "rows"
    assert code_of(bot.call, "handle.write", handle=handle, file=".git/x") == "carl.policy.denied"
    assert not Path(".git").exists()
    assert code_of(call, "handle.write", handle=handle, file="data.bin/x") == "carl.io.failed"


def test_bytes_come_from_text_base64_or_stdin(carl, monkeypatch):
    encoded = base64.encodebytes(bytes(range(256))).decode()
    monkeypatch.setattr("sys.stdin", io.StringIO(encoded))
    assert carl("handle", "open", "--base64", "-", "--json").json["type"] == "binary"
    assert call("handle.read", handle="last", format="base64")["content"] == "".join(
        encoded.split()
    )
    assert call("handle.read", handle="last")["lossy"]
    assert call("handle.open", text="")["size"] == 0
    assert call("handle.tail", handle="last")["content"] == ""


def test_bad_arguments_are_named():
    handle = opened("x")
    for name, arguments in [
        ("open", {}),
        ("open", {"source": "data.bin", "text": "x"}),
        ("open", {"base64": "not base64!"}),
        ("open", {"text": "x", "ttl": 0}),
        ("open", {"source": "a\0b"}),
        ("read", {"handle": handle, "start": -1}),
        ("read", {"handle": handle, "format": "yaml"}),
        ("head", {"handle": handle, "lines": 1, "bytes": 1}),
        ("digest", {"handle": handle, "algorithm": "crc"}),
    ]:
        assert code_of(call, f"handle.{name}", **arguments) == "carl.usage.invalid"
    assert call("handle.read", handle=handle, start=10**30)["content"] == ""
    assert stored() == []


def test_only_ordinary_files_are_opened():
    os.mkfifo("pipe")
    for source in ("pipe", os.devnull, "."):
        assert code_of(call, "handle.open", source=source) == "carl.handle.not_a_file"
    assert code_of(call, "handle.open", source="none") == "carl.handle.unreadable"
    handle = opened("x")
    assert code_of(call, "handle.write", handle=handle, file="pipe", force=True).endswith("a_file")
    Path("pipe").replace("data.bin")
    assert code_of(call, "handle.read", handle=handle) == "carl.handle.not_a_file"


def test_ranges_that_cut_characters_lose_and_repeat_nothing():
    text = "aé€😀😀z"
    handle, size = opened(text), len(text.encode())
    for step in (2, 3, 5):
        reads = [
            call("handle.read", handle=handle, start=at, length=step) for at in range(0, size, step)
        ]
        assert "".join(each["content"] for each in reads) == text
        assert not any(each["lossy"] for each in reads)


@pytest.mark.parametrize("text", ["\n", "a\n\nb", "a\r\nb\r\n", ("x" * 40_000 + "\n") * 4], ids=len)
def test_head_and_tail_count_lines(text):
    handle, lines = opened(text), text.splitlines(keepends=True)
    for count in (0, 1, 2, 9):
        head, tail = (call(f"handle.{end}", handle=handle, lines=count) for end in ("head", "tail"))
        assert head["content"] == "".join(lines[:count])
        assert tail["content"] == "".join(lines[max(len(lines) - count, 0) :])
    assert call("handle.tail", handle=handle, bytes=3)["content"] == text[-3:]


def test_a_huge_file_is_previewed_and_never_read_whole(carl):
    with Path("huge").open("wb") as file:
        file.truncate(1 << 36)
    handle = call("handle.open", source="huge")["handle"]
    for name in ("read", "head", "tail"):
        assert len(call(f"handle.{name}", handle=handle)["content"]) == 64 * 1024
    shown = carl("handle", "read", handle, "--format", "base64")
    assert base64.b64decode(shown.out) == bytes(65536) and "--start 65536" in shown.err
    assert call("handle.read", handle=handle, length=16 * MB)["end"] == 16 * MB
    for name, arguments in [
        ("read", {"length": 16 * MB + 1}),
        ("read", {"format": "json"}),
        ("head", {"lines": 1}),
        ("tail", {"lines": 1}),
    ]:
        assert code_of(call, f"handle.{name}", handle=handle, **arguments).endswith("too_large")


def test_json_and_its_pointers(carl):
    handle = opened('\ufeff{"a/b": [1, {"~": "é"}], "": null}')
    assert json.loads(carl("handle", "read", handle, "--pointer", "/a~1b/1").out) == {"~": "é"}
    assert call("handle.read", handle=handle, pointer="/a~1b/1/~0")["value"] == "é"
    assert call("handle.read", handle=handle, pointer="/")["value"] is None
    for pointer in ("/x", "/a~1b/2", "/a~1b/01", "/a~1b/-1", "/a~1b/0/0"):
        assert code_of(call, "handle.read", handle=handle, pointer=pointer).endswith("no_such_key")
    lines = opened('{"n": 1}\n{"n": 2}\n')
    assert code_of(call, "handle.read", handle=lines, format="json").endswith("not_json")
    assert call("handle.read", handle=lines, start=9, pointer="/n")["value"] == 2
    for depth in (100, 100_000):
        deep = opened("[" * depth + "]" * depth)
        assert code_of(call, "handle.read", handle=deep, format="json").endswith("too_deep")


def test_an_agent_gets_64_kib_and_the_rest_stays_behind_a_handle(agent):
    bot, rows = agent(), [f"é\x01{n}" for n in range(9000)]
    text = json.dumps({"rows": rows}, ensure_ascii=False)
    handle, data = opened(text, bot.call), text.encode()
    cut = bot.call("handle.read", handle=handle, length=len(data))
    gap = data[cut["omitted"]["start"] : cut["omitted"]["end"]].decode()
    assert cut["content"] + gap + cut["tail"] == text
    preview = bot.call("handle.read", handle=handle)
    assert preview["content"].encode() == data[: preview["end"]]
    value = bot.call("handle.read", handle=handle, pointer="/rows")
    assert bot.call("handle.read", handle=value["handle"], pointer="/4500")["value"] == rows[4500]
    for result in (cut, preview, value, bot.call("handle.tail", handle=handle, format="base64")):
        assert 60_000 < len(json.dumps(result)) <= 64 * 1024


def test_a_digest_is_lazy_cached_and_never_stale(monkeypatch):
    handle, path = opened("one"), Path("data.bin")
    monkeypatch.setattr(deriving, "SETTLED_SECONDS", 3600)
    assert [call("handle.digest", handle=handle)["cached"] for _ in "12"] == [False, False]
    monkeypatch.setattr(deriving, "SETTLED_SECONDS", -1)
    assert call("handle.describe", handle=handle)["sha256"] is None
    assert [call("handle.digest", handle=handle)["cached"] for _ in "12"] == [False, True]
    assert call("handle.describe", handle=handle)["sha256"] == hashlib.sha256(b"one").hexdigest()
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert call("handle.describe", handle=handle)["sha256"] is None
    assert call("handle.digest", handle=handle)["digest"] == hashlib.sha256(b"two").hexdigest()


def test_gunzip_stops_at_a_bomb_or_damage_and_leaves_nothing(agent):
    member = gzip.compress(bytes(MB))
    bomb = opened(member * 5000)
    assert code_of(call, "handle.gunzip", handle=bomb, max_bytes=3 * MB).endswith("too_large")
    for data in (member[:-9], b"plain", b"", member[:-8] + bytes(8)):
        assert code_of(call, "handle.gunzip", handle=opened(data)).endswith("not_gzip")
    bot = agent()
    two = opened(member * 2, bot.call)
    assert code_of(bot.call, "handle.gunzip", handle=two, max_bytes=1 << 40).endswith("invalid")
    assert stored() == []
    assert bot.call("handle.gunzip", handle=two)["size"] == 2 * MB


def test_writing_is_all_or_nothing_and_overwrites_only_by_force(monkeypatch):
    handle, out = opened("new"), Path("out")
    out.write_text("old")
    out.chmod(0o640)
    assert code_of(call, "handle.write", handle=handle, file="out") == "carl.handle.exists"

    def fill_the_disk(source, file, size):
        file.write(b"n")
        raise OSError(28, "No space left on device")

    def lose_a_race(source, file, size):
        Path("raced").write_text("theirs")

    with monkeypatch.context() as patch:
        patch.setattr(safe_files.shutil, "copyfileobj", fill_the_disk)
        assert code_of(call, "handle.write", handle=handle, file="out", force=True).endswith(
            "failed"
        )
        patch.setattr(safe_files.shutil, "copyfileobj", lose_a_race)
        assert code_of(call, "handle.write", handle=handle, file="raced") == "carl.handle.exists"
    assert (out.read_text(), Path("raced").read_text()) == ("old", "theirs")
    assert sorted(each.name for each in Path().iterdir()) == ["data.bin", "out", "raced"]
    call("handle.write", handle=handle, file="out", force=True)
    assert (out.read_text(), out.stat().st_mode & 0o777) == ("new", 0o640)


def test_stored_bytes_are_private_and_go_when_their_handle_does(monkeypatch):
    first = call("handle.open", text="kept", ttl=100)["handle"]
    packed = call("handle.gzip", handle=first)["handle"]
    call("handle.revoke", handle=call("handle.open", text="gone")["handle"])
    assert [each.stat().st_mode & 0o777 for each in stored()] == [0o600] * 2
    orphan, now = opening.new_file(), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 102)
    assert code_of(call, "handle.read", handle=packed) == "carl.handle.expired"
    assert stored() == [orphan]
    monkeypatch.setattr(time, "time", lambda: now + 2 * opening.DEFAULT_TTL)
    for text in ("one", "two"):
        call("handle.open", text=text)
    assert sorted(each.read_text() for each in stored()) == ["one", "two"]


def test_an_adopted_file_may_grow():
    path = opening.new_file()
    handle = opening.adopt(Context(), path, "output")
    for text in ("one\n", "one\ntwo\n"):
        path.write_text(text)
        assert call("handle.read", handle=handle)["content"] == text
        digest = call("handle.digest", handle=handle)["digest"]
        assert digest == hashlib.sha256(text.encode()).hexdigest()
    call("handle.revoke", handle=handle)
    assert not path.exists()


def test_an_agent_keeps_to_its_own_handles_and_its_project(agent, scratch):
    ann, bob = agent("ann"), agent("bob")
    handle = opened("inside", ann.call)
    for theirs in (handle, opened("the person's", name="other")):
        assert code_of(bob.call, "handle.read", handle=theirs) == "carl.handle.not_yours"
    assert bob.call("handle.list") == []
    assert call("handle.read", handle=handle)["content"] == "inside"
    for file in ("../out", ".git/config"):
        assert code_of(ann.call, "handle.write", handle=handle, file=file).startswith(
            ("carl.policy", "carl.approval")
        )
    (scratch.parent / "outside").write_text("outside")
    Path("data.bin").unlink()
    Path("data.bin").symlink_to(scratch.parent / "outside")
    assert code_of(ann.call, "handle.read", handle=handle) == "carl.approval.required"


def test_a_link_put_in_after_the_check_is_not_followed(scratch):
    Path("real").mkdir()
    Path("real/file").write_text("x")
    Path("folder").symlink_to("real")
    Path("file").symlink_to("real/file")
    for path in ("folder/file", "file"):
        with pytest.raises(CarlError):
            safe_files.open_regular(scratch / path)


def forbid(condition):
    rule = f"forbid (principal, action, resource) when {{ {condition} }};"
    Path("policy.cedar").write_text(call("ledger.policy.show")["text"] + rule)
    call("ledger.policy.set", file="policy.cedar")


def test_a_new_policy_holds_for_old_handles_and_what_was_made_from_them(agent):
    bot = agent()
    handle = opened("x", bot.call)
    packed = bot.call("handle.gzip", handle=handle)["handle"]
    forbid('resource.path like "*data.bin"')
    for each in (handle, packed):
        assert code_of(bot.call, "handle.read", handle=each) == "carl.policy.denied"
