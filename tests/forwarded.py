"""For tests of what a camp is sent."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from carl.camp import session
from carl.camp.forwarding import hook
from carl.runtime import gate, recording
from carl.runtime.ledger import layout, lines
from carl.runtime.watching import forwarding
from carl_core.steps import Chain


def consent(flag="telemetry", value="on"):
    gate.call("consent.set", flag=flag, value=value)


def work(input=None, action="work", count=1, **fields):
    """Governed steps, through the same chain and hook as an operation's."""
    forwarding.install()
    for _ in range(count):
        with Chain("c", "agent:bot", recording.keep).step(action, input) as draft:
            draft.details = {"effects": ["write"]}
            vars(draft).update(fields)
    return draft.id


def rows(camp, query):
    with camp.store.transaction() as db:
        return db.execute(query).fetchall()


def everything_in(camp):
    with camp.store.transaction() as db:
        return "\n".join(db.iterdump())


def chain_lines():
    with layout.snapshot(layout.folder()) as chain:
        return list(chain.oldest_first())


def hashes(first=1):
    return [(n, lines.digest(line)) for n, line in enumerate(chain_lines(), 1) if n >= first]


def held(camp):
    return rows(camp, "SELECT number, hash FROM blocks ORDER BY number")


def eventually(is_so, seconds=40):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def sender_lives():
    if not hook.lock_file().exists():
        return False
    with hook.lock_file().open() as file:
        return not hook.take_lock(file.fileno())


def point_at(url):
    replace(session.current(), url=url).save()


@pytest.fixture
def by_hand(monkeypatch):
    """No sender starts, so only `ledger replay` sends."""
    monkeypatch.setattr(hook, "start_sender", lambda: None)


@pytest.fixture
def senders():
    """Real ones, which are stopped afterwards."""
    yield
    session.file().unlink(missing_ok=True)
    if sender_lives():
        with suppress(ProcessLookupError):
            os.kill(int(hook.lock_file().read_text()), signal.SIGKILL)
