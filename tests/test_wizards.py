"""The wizards, through the installed command in a real pseudo-terminal."""

import os
import tomllib
from pathlib import Path

import pexpect
import pytest
import yaml

from carl.runtime import consent, gate, trust
from carl.runtime.project import user_state
from tests.conftest import COMMAND
from tests.test_env import rows
from tests.test_setup import HOOKS, KEY, key_server, no_keys, put, saved_anywhere  # noqa: F401

DOWN, ENTER, CTRL_C = "\x1b[B", "\r", "\x03"
pytestmark = pytest.mark.slow


def converse(words, *steps):
    """Each step is what to wait for, and what to type then. Returns the status and all shown."""
    environment = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": "1"}
    # An xdist worker has COLUMNS=80, which would wrap lines whatever the terminal's width.
    environment.pop("COLUMNS", None)
    shown = ""
    with pexpect.spawn(
        COMMAND, words, env=environment, encoding="utf-8", dimensions=(40, 160), timeout=60
    ) as child:
        child.delaybeforesend = None
        for awaited, keys in steps:
            child.expect_exact(awaited)
            shown += child.before + child.after
            child.send(keys)
        shown += child.read()
    return child.exitstatus, shown


@pytest.mark.usefixtures("key_server")
def test_init_keeps_what_was_answered_and_repeats_safely(scratch):
    begun = [
        ("Who should answer", ENTER),
        ("Model (", ENTER),
        ("Enter skips", "a-wrong-key" + ENTER),
    ]
    begun += [("refused that key", ""), ("Enter skips", KEY + ENTER)]
    code, shown = converse(["init"], *begun, ("What may leave", CTRL_C))
    assert (code, KEY in shown, "mode 0600" in shown) == (130, False, True)
    assert [each["name"] for each in gate.call("secret.list")] == ["ANTHROPIC_API_KEY"]
    code, shown = converse(
        ["init"],
        ("replace the stored", DOWN + ENTER),
        ("Enter keeps yours", KEY + ENTER),
        ("stored encrypted", ""),
        ("What may leave", f"{DOWN}{DOWN} {ENTER}"),
        ("sample project", ENTER),
        ("which folder", ENTER),
        ("carl doctor", ENTER),
    )
    assert (code, "Importing" in shown) == (0, False)
    assert tomllib.loads((user_state() / "settings.toml").read_text()) == {"provider": "anthropic"}
    assert [flag for flag, on in consent.flags().items() if on] == ["updates"]
    assert trust.is_trusted(scratch / "carl-sample")
    assert saved_anywhere(KEY) == []


def test_env_resumes_and_asks_again_after_a_bad_answer():
    rows("unnamed")
    put("carl.yaml", "# mine")
    replace = ("already exists", DOWN + DOWN + ENTER)
    begun = [("be changed?", DOWN + DOWN + ENTER), ("Which rows?", ENTER), ("Which column", CTRL_C)]
    assert converse(["env"], replace, *begun)[0] == 130
    assert Path("carl.yaml").read_text() == "# mine"
    code, _ = converse(
        ["env"],
        replace,
        ("Go on with these", ENTER),
        ("Which column", ENTER),
        ("should it learn", DOWN + ENTER),
        ("Where will it", ENTER),
        ("earns a reward", DOWN + DOWN + ENTER),
        ("Type file.py:function:", "mine.py:nope" + ENTER),
        ("no function 'nope'", ""),
        ("earns a reward", ENTER),
        ("run pass", ENTER),
    )
    config = yaml.safe_load(Path("carl.yaml").read_text())
    assert (code, config["model"]["lora"]) == (0, None)
    assert config["training"] == {"method": "grpo", "rewards": ["exact"]}
    assert config["data"]["columns"] == {"prompt": "message", "answer": "queue"}


def test_a_start_offers_the_setup_once_and_asks_about_trust_until_a_yes(scratch):
    put(".carl/hooks.toml", HOOKS)
    leave = ("xplore", "/exit" + ENTER)
    _, shown = converse([], ("Set it up now?", "n\r"), ("Trust this folder?", ENTER), leave)
    assert "python 'check it.py'" in shown
    assert trust.standing(scratch) == "untrusted"
    _, shown = converse([], ("Trust this folder?", "y\r"), leave)
    assert ("Set it up now?" in shown, trust.standing(scratch)) == (False, "trusted")
    assert "Trust this folder?" not in converse([], leave)[1]
