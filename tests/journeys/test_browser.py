"""The agent logs in to a page in a real browser, and never learns the password."""

import base64
import json
import subprocess
from pathlib import Path

import pytest

from carl.runtime import gate
from tests.browsing import LOCAL, PASSWORD
from tests.browsing import sites as sites
from tests.chatting import results
from tests.conftest import COMMAND
from tests.provider_server import call, say

pytestmark = pytest.mark.slow


def carl(*words, stdin=""):
    done = subprocess.run([COMMAND, *words], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def tool(name, **arguments):
    return call("call_tool", {"name": f"browser_{name}", "arguments": arguments})


def traces(data):
    """By its first word, which every escape leaves alone, and not by CARL's own masking."""
    word = PASSWORD.split()[0].encode()
    spellings = [word, word.hex().encode(), word.decode().encode("utf-16-le")]
    spellings += [base64.b64encode(word[shift:][:6]) for shift in range(3)]
    return [each for each in spellings if each.lower() in data.lower()]


def test_log_in_and_tell_me_my_balance(settled, provider, sites, tmp_path):
    site = sites()
    printed = carl("secret", "set", "BANK", "--origin", site.url, stdin=PASSWORD)
    opening = tool("open", url=f"{site.url}/login", allow_private=LOCAL)
    typing = tool("type-secret", target="2", secret="BANK")

    def approve(need):
        (request,) = gate.call("approval.list")
        assert need in request["needs"][0]
        return carl("approval", "approve", request["id"])

    provider.script(opening, say("May I open it?"))
    printed += carl("ask", "Log in as ada with the secret BANK, and tell me my balance.")
    printed += approve("a private address")
    naming = tool("type", target="1", text="ada")
    provider.script(opening, tool("text"), naming, typing, say("May I type it?"))
    printed += carl("ask", "--session", "last", "Go on.")
    printed += approve("use a secret on 127.0.0.1")
    looking = [tool("text"), tool("screenshot")]
    provider.script(
        *(typing, tool("click", target="Show"), *looking, tool("click", target="Log in")),
        *(*looking, tool("close"), say("You have 42 credits.")),
    )
    printed += carl("ask", "--session", "last", "Go on.")

    assert ("/session", {"user": "ada", "pw": PASSWORD}) in site.seen
    read = "".join(results(provider.requests[-1]))
    assert "Welcome, ada" in read and "You gave [secret]" in read and "Mail [EMAIL]" in read
    assert provider.violations == [] and gate.call("browser.list") == []
    assert traces(json.dumps(site.seen).encode()), "The search can't find it"
    assert traces((json.dumps(provider.requests) + printed).encode()) == []
    files = [each for each in Path(tmp_path).rglob("*") if each.is_file()]
    assert {"carl.db", "chain.jsonl"} <= {each.name for each in files}
    assert any(b"You gave [secret]" in each.read_bytes() for each in files), "No session was kept"
    assert [each for each in files if traces(each.read_bytes())] == []
    steps = [each["step"] for each in gate.call("ledger.show", limit=200)]
    typed = [each["outcome"] for each in steps if each["action"] == "browser.type-secret"]
    assert sorted(typed) == ["denied", "ok"] and gate.call("ledger.verify")["ok"]
