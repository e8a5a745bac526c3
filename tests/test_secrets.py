"""`carl secret`, and what becomes of a secret that turns up elsewhere."""

import base64
import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import ClassVar

import pytest
from keyring.backend import KeyringBackend

from carl import CarlError, call
from carl.handles.secrets import keeping
from carl.handles.secrets.using import reveal
from carl.runtime import secret_key, secret_store, trace
from carl.runtime.operation import Context
from carl.runtime.project import user_state
from carl_core import redaction
from tests.conftest import COMMAND
from tests.test_handles_data import code_of, opened

VALUE = "QXZ-KJW-VQZ-XJK-WZQ"


class Ring(KeyringBackend):
    """Stands in for the system's keyring."""

    priority = 1
    kept: ClassVar[dict] = {}
    locked = False

    def set_password(self, service, username, password):
        self.kept[service, username] = password

    def get_password(self, service, username):
        if self.locked:
            raise PermissionError("it is locked")
        return self.kept.get((service, username))


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """Call it to forget all that a new `carl` wouldn't know."""
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", "keyring.backends.fail.Keyring")

    def forget():
        monkeypatch.setattr(redaction, "_spellings", ())
        monkeypatch.setattr(redaction, "_keys", frozenset())
        monkeypatch.setattr(redaction, "_numbers", frozenset())
        monkeypatch.setattr(secret_store, "_remembered", ())
        monkeypatch.setattr(secret_key, "_loaded", {})

    forget()
    return forget


def store(name="KEY", value=VALUE, **more):
    return call("secret.set", name=name, value=value, **more)


def everything_stored():
    return b"".join(path.read_bytes() for path in user_state().rglob("*") if path.is_file())


def test_a_secrets_life_at_the_terminal(carl, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(VALUE + "\n"))
    made = carl("secret", "set", "KEY")
    assert "no working keyring" in made.err
    assert reveal(Context(), "KEY") == VALUE
    assert reveal(Context(), carl("secret", "mint", "other").out.strip()) != VALUE
    private = [secret_store.store_file(), *user_state().glob("keys/secrets-*")]
    assert [path.stat().st_mode & 0o777 for path in private] == [0o600] * 2
    shown = [made, carl("secret", "list"), carl("secret", "revoke", "KEY")]
    assert all("KEY" in each.out and VALUE not in each.out + each.err for each in shown)
    assert [each["name"] for each in carl("secret", "list", "--json").json] == ["other"]
    assert carl("secret", "set", "KEY", VALUE[:5]).code == 2
    with pytest.raises(CarlError, match="revoked"):
        reveal(Context(), "KEY")
    assert VALUE.encode() not in everything_stored()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_secret_may_be_piped_from_windows(carl, monkeypatch, encoding):
    piped = io.BytesIO(f"{VALUE}é\r\n".encode(encoding))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(piped))
    assert carl("secret", "set", "KEY").code == 0
    assert reveal(Context(), "KEY") == f"{VALUE}é"


def test_a_message_that_cuts_a_secret_shows_none_of_it(carl):
    store(value=(value := f"{VALUE}!{VALUE[::-1]}!{VALUE}"))
    Path("a.jsonl").write_text(json.dumps({"id": 1, "score": value}))
    Path("b.json").write_text(value)
    for words in (["eval", "compare", "a.jsonl", "a.jsonl"], ["data", "check", "b.json"]):
        assert "'[secret]'" in carl(*words, "--json").error["message"]
    assert VALUE.encode() not in everything_stored()


def test_an_agent_cannot_write_the_mask_over_a_secret(agent):
    store()
    bot = agent()
    read = bot.call("handle.read", handle=opened(f"key={VALUE}\n", bot.call, "a.ini"))["content"]
    edited = bot.call("handle.open", text=f"{read}more=1\n")["handle"]
    code = code_of(bot.call, "handle.write", handle=edited, file="a.ini", force=True)
    assert (code, Path("a.ini").read_text()) == ("carl.handle.would_lose_secret", f"key={VALUE}\n")
    Path("notes.txt").write_text("no secret")
    assert bot.call("handle.write", handle=edited, file="notes.txt", force=True)["size"]


def test_json_in_utf16_is_masked_too(agent):
    store()
    bot = agent()
    handle = opened(json.dumps({"key": VALUE}).encode("utf-16"), bot.call)
    result = bot.call("handle.read", handle=handle, format="json")
    assert (result["value"], result["masked"]) == ({"key": "[secret]"}, 1)


def test_a_name_is_taken_over_only_by_force():
    first = store()
    assert code_of(call, "secret.set", name="KEY", value="x" * 20) == "carl.secret.exists"
    assert reveal(Context(), "KEY") == VALUE
    store(value="the second value", force=True)
    call("secret.revoke", name=first["handle"], forget=True)
    assert reveal(Context(), "KEY") == "the second value"
    assert len(secret_store.read()["values"]) == 1


def test_what_cant_be_masked_or_named_is_refused():
    names = ("a b", "last", "secret_0a", "hf_" + "a" * 34, VALUE)
    values = ("short", " a     ", "x" * 20_000, "with a \0 in it")
    for name, value in [*((n, VALUE) for n in names), *(("KEY", v) for v in values)]:
        assert code_of(call, "secret.set", name=name, value=value) == "carl.secret.invalid"
    assert call("secret.list") == []
    assert VALUE.encode() not in everything_stored()
    events = []
    store(value="eight888", on_event=events.append)
    assert events[0].data["code"] == "carl.secret.short"


def test_an_agent_mints_and_may_do_little_else(agent, monkeypatch):
    ann, bob = agent("ann"), agent("bob")
    store()
    minted = ann.call("secret.mint", name="anns")
    assert len(value := reveal(Context(), "anns")) == 64
    assert value not in str(minted) and value.encode() not in everything_stored()
    assert [each["name"] for each in bob.call("secret.list")] == ["KEY"]
    for name, arguments, code in [
        ("set", {"name": "new", "value": VALUE}, "carl.gate.capability"),
        ("revoke", {"name": "KEY"}, "carl.gate.capability"),
        ("mint", {"name": "KEY"}, "carl.secret.exists"),
        ("mint", {"name": "anns"}, "carl.secret.exists"),
        ("mint", {"name": "KEY", "force": True}, "carl.policy.denied"),
        ("copy", {"name": "KEY"}, "carl.approval.required"),
    ]:
        assert code_of(bob.call, f"secret.{name}", **arguments) == code
    monkeypatch.setattr(keeping, "MOST_FOR_AN_AGENT", 1)
    assert code_of(ann.call, "secret.mint", name="more") == "carl.secret.too_many"


def test_a_stored_secret_is_masked_in_output_errors_steps_and_the_ledger(agent, new_process):
    bot = agent()
    store()
    new_process()
    handle = opened(f"key = {VALUE}\n", bot.call)
    words, env = [COMMAND, "handle", "read", handle], {**os.environ, "CARL_IDENTITY": bot.token}
    assert subprocess.check_output(words, env=env, text=True) == "key = [secret]\n"
    with pytest.raises(CarlError, match=r"Can't read .*\[secret\]"):
        bot.call("handle.open", source=VALUE)
    assert VALUE in call("handle.read", handle=handle)["content"]
    assert trace.steps(action="handle.read")[-1].output["content"] == "key = [secret]\n"
    bot.call("handle.write", handle=handle, file=f"{VALUE}.txt")
    assert "[secret].txt" in (user_state() / "ledger" / "chain.jsonl").read_text()
    assert VALUE.encode() not in everything_stored()


def test_an_agent_cant_get_a_secret_out_in_pieces(agent):
    bot, token = agent(), "hf_" + "QXZ" * 12
    store()
    text = f"é {VALUE} {token}".encode()
    handle = opened(b"\xff" + text, bot.call)
    shown = [bot.call(f"handle.{end}", handle=handle, bytes=9) for end in ("head", "tail")]
    shown += [bot.call("handle.read", handle=handle, start=at, length=5) for at in range(0, 60, 7)]
    assert all(each["masked"] and not set("QXZKJWV") & set(each["content"]) for each in shown)
    encoded = bot.call("handle.read", handle=handle, start=6, format="base64")["content"]
    assert base64.b64decode(encoded) == b"[secret] [secret]"
    packed = bot.call("handle.gzip", handle=handle)["handle"]
    twice = opened(gzip.compress(gzip.compress(text)), bot.call, "twice.gz")
    for name, arguments in [
        ("read", {"handle": packed, "format": "base64"}),
        ("tail", {"handle": twice, "bytes": 20}),
        ("digest", {"handle": handle}),
        ("digest", {"handle": packed}),
    ]:
        assert code_of(bot.call, f"handle.{name}", **arguments) == "carl.handle.may_hold_secret"
    bot.call("handle.write", handle=packed, file="out.gz")
    assert gzip.decompress(Path("out.gz").read_bytes()) == b"\xff" + text
    bot.call("handle.gzip", handle=opened("harmless", bot.call))
    encoded = bot.call("handle.read", handle="last", format="base64")["content"]
    assert gzip.decompress(base64.b64decode(encoded)) == b"harmless"


def test_json_gives_no_part_of_a_secret_away(agent):
    bot, account = agent(), '{"id": "QXZ", "pin": 9182736450}'
    store("account", account)
    store()
    handle = opened(account, bot.call)
    assert code_of(bot.call, "handle.read", handle=handle, pointer="/id").endswith("not_json")
    assert code_of(bot.call, "handle.read", handle=handle, start=21, length=4, format="json")
    handle = opened(json.dumps({"a": VALUE}).replace("-", "\\u002d"), bot.call)
    assert bot.call("handle.read", handle=handle, pointer="/a")["value"] == "[secret]"


def test_a_secret_that_has_ended_is_masked_until_it_is_forgotten(new_process, monkeypatch):
    def is_masked(value):
        new_process()
        secret_store.remember_all()
        return redaction.mask(value) != value

    store(ttl=60)
    store("revoked", "a revoked value")
    call("secret.revoke", name="revoked")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 61)
    with pytest.raises(CarlError, match="expired"):
        reveal(Context(), "KEY")
    assert is_masked(VALUE) and is_masked("a revoked value")
    call("secret.revoke", name="revoked", forget=True)
    assert is_masked(VALUE) and not is_masked("a revoked value")
    monkeypatch.setattr(time, "time", lambda: now + 62 + secret_store.MASKED_SECONDS)
    assert not is_masked(VALUE)
    assert secret_store.read()["values"] == {}


def test_the_key_goes_in_a_keyring_that_works(agent, carl, new_process, monkeypatch):
    monkeypatch.setenv("PYTHON_KEYRING_BACKEND", f"{__name__}.Ring")
    bot = agent()
    assert store()["key_kept_in"] == "keyring"
    assert not any(key.encode() in everything_stored() for key in Ring.kept.values())
    new_process()
    monkeypatch.setattr(Ring, "locked", True)
    assert code_of(bot.call, "handle.list") == "carl.secret.locked"
    listed = carl("secret", "list")
    assert listed.code == 0 and "can't be masked" in listed.err
    monkeypatch.setattr(Ring, "locked", False)
    assert reveal(Context(), "KEY") == VALUE


def test_a_damaged_store_or_a_lost_key_is_never_written_over(agent, new_process):
    bot, path = agent(), secret_store.store_file()
    store()
    good = path.read_text()
    for bad in (good[:-5], "[]", good.replace('"sealed": "', '"sealed": "00')):
        path.write_text(bad)
        new_process()
        assert code_of(bot.call, "handle.list") == "carl.secret.unreadable"
    path.write_text(good)
    next(user_state().glob("keys/secrets-*")).unlink()
    new_process()
    assert code_of(call, "secret.mint", name="new") == "carl.secret.key_missing"
    assert path.read_text() == good


def test_several_processes_at_once():
    names = ["a", "b", "same", "same"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    children = [subprocess.Popen([COMMAND, "secret", "mint", name], **quiet) for name in names]
    assert sorted(child.wait() for child in children) == [0, 0, 0, 2]
    assert len({reveal(Context(), name) for name in names}) == 3


def test_with_no_secret_nothing_heavy_is_imported():
    code = (
        "from carl.runtime.secret_store import *; remember_all(); import sys; print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cryptography", "keyring"} & set(modules)


def test_with_no_clipboard_the_error_says_what_is_needed(carl, monkeypatch, scratch):
    store()
    monkeypatch.setenv("PATH", str(scratch))
    error = carl("secret", "copy", "KEY", "--json").error
    assert error["code"] == "carl.clipboard.unavailable" and "xclip" in error["hint"]


@pytest.fixture
def display(monkeypatch):
    """An X server of the test's own."""
    if sys.platform != "linux":
        pytest.skip("Elsewhere, the clipboard would be the user's own.")
    if not all(map(shutil.which, ("Xvfb", "xclip", "xsel"))):
        assert shutil.which("apt-get"), "This needs Xvfb, xclip and xsel on PATH."
        apt = ["sudo", "-n"] * bool(os.getuid()) + ["apt-get", "-qy"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "xvfb", "xclip", "xsel"], check=True)
    words = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        monkeypatch.setenv("DISPLAY", f":{int(server.stdout.readline())}")
        monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
        yield server
        server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["xclip", "xsel"])
def test_the_clipboard_gets_it_and_is_cleared(tool, display, carl, agent, scratch, monkeypatch):
    paste = [shutil.which("xclip"), "-selection", "clipboard", "-o"]

    def comes_to_hold(text):
        for _ in range(300):
            if subprocess.run(paste, capture_output=True, text=True).stdout == text:
                return True
            time.sleep(0.1)
        return False

    (scratch / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(scratch))
    store(value=f"{VALUE} é")
    store("other", "another value")
    copied = agent(approve=True).call("secret.copy", name="KEY", clear_after=3)
    assert (copied["tool"], copied["clear_after"]) == (tool, 3)
    assert comes_to_hold(f"{VALUE} é") and comes_to_hold("")
    carl("secret", "copy", "KEY", "--clear-after", 2)
    assert "until you copy" in carl("secret", "copy", "other", "--clear-after", 0).out
    time.sleep(4)
    assert comes_to_hold("another value")
    assert VALUE.encode() not in everything_stored()
    display.terminate()
    display.wait()
    assert carl("secret", "copy", "KEY", "--json").error["code"] == "carl.clipboard.failed"
