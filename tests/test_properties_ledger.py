"""Appends, kills and damage in any order, against a verifier written from docs/ledger.md."""

import hashlib
import json
import os
from contextlib import ExitStack
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from carl.runtime.keys import signing_key
from carl.runtime.ledger import layout, store
from carl.runtime.ledger.given import Kept
from carl.runtime.ledger.lines import Head
from carl.runtime.ledger.verification import verify_own
from carl_core.files import append_line, drop_half_line, read_lines
from tests.properties import afresh, examples
from tests.test_ledger import step

ZEROS = "0" * 64
places, lengths = st.integers(0, 10_000), st.sampled_from([1, 0, 10_000])
rarely = st.sampled_from([False, False, True])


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

    @initialize(count=st.integers(2, 4))
    def begin(self, count):
        for _ in range(count):
            self.append()
        self.keep_the_head()

    @rule(killed_at=st.none() | places, written=places)
    def append(self, killed_at=None, written=0):
        """A kill leaves the files as they were at some sync, or with part of the next write."""
        before, moments = self.now(), [files()]

        def synced(descriptor):
            old, new = (each.get("chain.jsonl", b"") for each in (moments[-1], files()))
            if len(new) > len(old) and new.startswith(old):
                part = new[: len(old) + written % (len(new) - len(old))]
                moments.append(files() | {"chain.jsonl": part})
            moments.append(files())

        self.count += 1
        with self.patch.context() as patch:
            patch.setattr(os, "fsync", synced)
            store.append(step(id=(id := f"{self.count:016}")))
        found = [read(each, self.key) for each in moments]
        if before is None:
            assert not any(found), "an append hid the damage"
        else:
            assert all(each and each[1] in (before[1], [*before[1], id]) for each in found)
            assert self.now()[1] == [*before[1], id]
        if killed_at is not None:
            restore(moments[-2 - killed_at % (len(moments) - 1)])
        self.history.append(files())

    @rule()
    def keep_the_head(self):
        if found := self.now():
            self.kept = Head(len(found[1]), found[0][-1])

    def try_out(self, state, stays):
        """Most damage is undone again, or little else would meet a sound ledger."""
        before = files()
        restore(state)
        self.it_verifies_just_when_it_is_sound()
        self.append()
        if not stays:
            restore(before)

    def one_of(self, which, *starts):
        names = [name for name in files() if name.startswith(starts)]
        return (name := names[which % len(names)]), files()[name]

    @rule(which=places, at=places, length=lengths, new=st.binary(max_size=1), stays=rarely)
    def change_bytes(self, which, at, length, new, stays):
        name, old = self.one_of(which, "chain", "head")
        at %= len(old) + 1
        self.try_out(files() | {name: old[:at] + new + old[at + length :]}, stays)

    @rule(which=places, at=places, length=lengths, taken=st.lists(places, max_size=2), stays=rarely)
    def move_lines(self, which, at, length, taken, stays):
        """Any block that was ever written may come back, also one of a branch that was undone."""
        chains = [it for state in self.history for name, it in state.items() if "chain" in name]
        ever = [*dict.fromkeys(line for each in chains for line in each.splitlines(True))]
        name, old = self.one_of(which, "chain")
        at %= len(lines := old.splitlines(True)) + 1
        lines[at : at + length] = [ever[each % len(ever)] for each in taken]
        self.try_out(files() | {name: b"".join(lines)}, stays)

    @rule(
        when=places, which=st.sampled_from(["head", "", "chain", "chain.", "chain-"]), stays=rarely
    )
    def put_back(self, when, which, stays):
        """With no name, it is the whole folder, which only a kept head can show."""
        old = self.history[when % len(self.history)]
        left = {name: it for name, it in files().items() if not name.startswith(which)}
        self.try_out(left | {name: it for name, it in old.items() if name.startswith(which)}, stays)

    @invariant()
    def it_verifies_just_when_it_is_sound(self):
        found = self.now()
        assert verify_own()["ok"] == bool(found)
        holds = bool(found) and self.kept in enumerate(found[0])
        assert verify_own(kept=Kept(self.kept))["ok"] == holds


TestLedger = Ledger.TestCase
TestLedger.settings = examples(10, stateful_step_count=8)


def test_each_moment_of_a_kill_and_each_older_head():
    """So few examples can't be trusted to reach these."""
    machine = Ledger()
    with machine.stack:
        for moment in (0, 0, 1, 1, 2, 2, 3, 3, 4, None):
            machine.append(moment, written=200)
            machine.it_verifies_just_when_it_is_sound()
        for when in range(len(machine.history)):
            machine.put_back(when, "head", stays=False)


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
