"""Appends, kills and damage in any order, against a verifier written from docs/ledger.md."""

import hashlib
import json
import os
from contextlib import ExitStack
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from carl.runtime.keys import signing_key
from carl.runtime.ledger import layout, store
from carl.runtime.ledger.given import Kept
from carl.runtime.ledger.lines import Head
from carl.runtime.ledger.verification import verify_own
from carl_core.files import append_line, drop_half_line, read_lines
from tests.properties import afresh, examples
from tests.test_ledger import step

ZEROS = "0" * 64
places = st.integers(0, 10_000)


def files():
    return {path.name: path.read_bytes() for path in sorted(layout.folder().iterdir())}


def restore(state):
    for path in layout.folder().iterdir():
        path.unlink()
    for name, content in state.items():
        (layout.folder() / name).write_bytes(content)


def signed(line, key):
    """Its fields, or None."""
    body, _, end = line.rpartition(b',"signature":"')
    try:
        key.verify(signature := bytes.fromhex(end[:128].decode()), body)
    except (InvalidSignature, ValueError):
        return None
    return json.loads(line) if end == signature.hex().encode() + b'"}\n' else None


def read(state, key):
    """The hash and the step's id of each block, or None unless the whole is sound."""
    hashes, ids = [ZEROS], []
    for name in (name for name in state if name.startswith("chain")):
        *whole, fragment = state[name].split(b"\n")
        for line in whole:
            block = signed(line + b"\n", key)
            if not block or (block["number"], block["previous"]) != (len(hashes), hashes[-1]):
                return None
            hashes.append(hashlib.sha256(line).hexdigest())
            ids.append(block["step"]["id"])
        begun = f'{{"format":1,"number":{len(hashes)},"previous":"{hashes[-1]}",'.encode()
        torn = begun.startswith(fragment[: len(begun)].partition(b"\0")[0])
        if fragment and not (torn and name == "chain.jsonl"):
            return None
    head = signed(state.get("head.json", b""), key)
    # A kill may leave the head one block behind.
    is_named = head and (head["blocks"], head["hash"]) in [*enumerate(hashes)][-2:]
    return (hashes, ids) if is_named else None


class Ledger(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.patch = self.stack.enter_context(afresh())
        self.patch.setattr(store, "ROTATE_BYTES", 1500)
        self.patch.setattr(store, "ROOM_BYTES", 1)
        store.check_writable()
        self.key = signing_key("ledger").public_key()
        self.history, self.kept, self.count = [files()], Head(0, ZEROS), 0

    def teardown(self):
        self.stack.close()

    def now(self):
        return read(files(), self.key)

    @initialize(count=st.integers(0, 4))
    def begin(self, count):
        for _ in range(count):
            self.append(None, 0)
        self.keep_the_head()

    @rule(killed_at=st.none() | places, written=places)
    def append(self, killed_at, written):
        """A kill leaves the files as they were at some sync, with part of the next write."""
        before, moments = self.now(), [files()]
        self.count += 1
        with self.patch.context() as patch:
            patch.setattr(os, "fsync", lambda descriptor: moments.append(files()))
            store.append(step(id=(id := f"{self.count:016}")))
        if killed_at is not None:
            at = killed_at % (len(moments) - 1)
            old, new = (each.get("chain.jsonl", b"") for each in moments[at : at + 2])
            if len(new) > len(old) and new.startswith(old):
                part = new[: len(old) + written % (len(new) - len(old) + 1)]
                moments[at] = moments[at + 1] | {"chain.jsonl": part}
            restore(moments[at])
        self.history.append(files())
        after = self.now()
        if before is None:
            assert after is None, "an append hid the damage"
        else:
            assert after and after[1] in [[*before[1], id], *[before[1]] * (killed_at is not None)]

    @rule()
    def keep_the_head(self):
        if found := self.now():
            self.kept = Head(len(found[1]), found[0][-1])

    @rule(which=places, at=places, length=st.sampled_from([0, 1, 10**4]), new=st.binary(max_size=1))
    def change_bytes(self, which, at, length, new):
        names = [name for name in files() if name.startswith(("chain", "head"))]
        if names:
            path = layout.folder() / names[which % len(names)]
            at %= len(old := path.read_bytes()) + 1
            path.write_bytes(old[:at] + new + old[at + length :])

    @rule(which=places, at=places, removed=st.integers(0, 2), taken=st.lists(places, max_size=2))
    def move_lines(self, which, at, removed, taken):
        """Any block that was ever written may come back, also one of a branch that was undone."""
        chains = [it for state in self.history for name, it in state.items() if "chain" in name]
        ever = [*dict.fromkeys(line for each in chains for line in each.splitlines(True))]
        if ever and (names := [name for name in files() if name.startswith("chain")]):
            path = layout.folder() / names[which % len(names)]
            at %= len(lines := path.read_bytes().splitlines(True)) + 1
            lines[at : at + removed] = [ever[each % len(ever)] for each in taken]
            path.write_bytes(b"".join(lines))

    @precondition(lambda self: len(self.history) > 1)
    @rule(when=places, which=st.sampled_from(["", "", "head", "chain", "chain.", "chain-"]))
    def put_back(self, when, which):
        """With no name, it is the whole folder, which only a kept head can show."""
        old = self.history[when % len(self.history)]
        left = {name: it for name, it in files().items() if not name.startswith(which)}
        restore(left | {name: it for name, it in old.items() if name.startswith(which)})

    @invariant()
    def it_verifies_just_when_it_is_sound(self):
        found = self.now()
        assert verify_own()["ok"] == bool(found)
        holds = bool(found) and self.kept in enumerate(found[0])
        assert verify_own(kept=Kept(self.kept))["ok"] == holds


class Undamaged(Ledger):
    """Damage stays, so in the other machine few kills meet a sound ledger."""

    change_bytes = move_lines = put_back = keep_the_head = lambda self: None


TestLedger, TestKills = Ledger.TestCase, Undamaged.TestCase
TestLedger.settings = examples(20, stateful_step_count=6)
TestKills.settings = examples(10, stateful_step_count=8)


@examples(15)
@given(st.lists(st.tuples(st.text("a\n\r\u2028é", max_size=3), st.integers(0, 3))))
def test_a_plain_log_gives_each_whole_line_once_wherever_its_writer_was_killed(writes):
    (log := Path("log.jsonl")).unlink(missing_ok=True)
    seen, offset = [], 0
    for text, lost in writes:
        drop_half_line(log)
        append_line(log, text)
        os.truncate(log, log.stat().st_size - lost)
        new, offset = read_lines(log, offset)
        seen += new
    assert seen == read_lines(log)[0] == [text for text, lost in writes if not lost]
