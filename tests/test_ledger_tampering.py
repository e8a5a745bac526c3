"""Verify names the place, and goes on naming it after more work has been recorded."""

import json
import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from carl import call
from carl.runtime.keys import key_file, signing_key
from carl.runtime.ledger import layout, lines, store
from carl.runtime.ledger.verification import Source, check, verify_own
from carl_core.steps import Step
from tests.test_ledger import add, all_lines, chain_files, step, verdict

BLOCKS = 8


@pytest.fixture
def chain(monkeypatch):
    """Blocks 1 to 3, 4 to 6, and 7 and 8, in three files."""
    monkeypatch.setattr(store, "ROTATE_BYTES", 2100)
    # These tests aren't about power cuts, and make thousands of appends.
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    add(BLOCKS)
    assert len(chain_files()) == 3
    return all_lines()


def put(new):
    files = [layout.folder() / f"chain{part}.jsonl" for part in ("-000001", "-000002", "")]
    for path in chain_files():
        path.unlink()
    for path, some in zip(files, (new[:3], new[3:6], new[6:]), strict=True):
        path.write_bytes(b"".join(some))


def head():
    return layout.folder() / "head.json"


def change(number, edit):
    return lambda old: put([edit(line) if n == number else line for n, line in enumerate(old, 1)])


def order(*numbers):
    return lambda old: put([old[number - 1] for number in numbers])


def signed_again(old, key):
    new, end = [], lines.EMPTY
    for line in old:
        new.append(lines.block_line(Step.from_dict(json.loads(line)["step"]), end, key))
        end = lines.Head(end.blocks + 1, lines.digest(new[-1]))
    put(new)
    head().write_bytes(lines.head_line(end, key))


def with_own_public_key(old):
    signed_again(old, key := Ed25519PrivateKey.generate())
    layout.public_key_file().write_text(lines.key_text(key))


def cut_with_head(old, key):
    put(old[:5])
    head().write_bytes(lines.head_line(lines.Head(5, lines.digest(old[4])), key))


def older_head(old):
    head().write_bytes(lines.head_line(lines.Head(6, lines.digest(old[5])), signing_key("ledger")))


def one_by_the_holder(old):
    new = lines.block_line(step(), lines.Head(3, lines.digest(old[2])), signing_key("ledger"))
    put([*old[:3], new, *old[4:]])


def respelt(line):
    return json.dumps(json.loads(line)).encode() + b"\n"


CASES = {
    "edit": (change(4, lambda line: line.replace(b'"ok"', b'"denied"')), 4, "edited"),
    "edit the last": (change(8, lambda line: line.replace(b"ada", b"eve")), 8, "edited"),
    "spaces": (change(2, respelt), 2, "edited"),
    "CRLF": (change(8, lambda line: line[:-1] + b"\r\n"), 8, "edited"),
    "hex case": (change(8, lambda line: line[:-131] + line[-131:].upper()), 8, "edited"),
    "a key twice": (change(8, lambda line: line[:-2] + b',"step":{}}\n'), 8, "edited"),
    "a blank line": (change(5, lambda line: b"\n" + line), 5, "unreadable"),
    "junk after": (change(8, lambda line: line + b"junk\n"), 9, "unreadable"),
    "unfinished junk after": (change(8, lambda line: line + b"junk"), 9, "cut"),
    "delete the first": (order(2, 3, 4, 5, 6, 7, 8), 1, "missing"),
    "delete one": (order(1, 2, 3, 4, 6, 7, 8), 5, "missing"),
    "delete the last": (order(1, 2, 3, 4, 5, 6, 7), 8, "cut"),
    "delete the first file": (lambda old: chain_files()[0].unlink(), 1, "missing"),
    "delete a rotated file": (lambda old: chain_files()[1].unlink(), 4, "missing"),
    "delete the current file": (lambda old: chain_files()[2].unlink(), 7, "cut"),
    "delete every file": (lambda old: [path.unlink() for path in chain_files()], 1, "cut"),
    "delete the folder": (lambda old: shutil.rmtree(layout.folder()), 1, "head_missing"),
    "swap": (order(1, 2, 4, 3, 5, 6, 7, 8), 3, "missing"),
    "swap the last": (order(1, 2, 3, 4, 5, 6, 8, 7), 7, "missing"),
    "repeat": (order(1, 2, 2, 3, 4, 5, 6, 7, 8), 3, "out_of_order"),
    "repeat the last": (order(1, 2, 3, 4, 5, 6, 7, 8, 8), 9, "out_of_order"),
    "cut inside a line": (change(8, lambda line: line[:200]), 8, "cut"),
    "cut the newline": (change(8, lambda line: line[:-1]), 8, "cut"),
    "lose the head": (lambda old: head().unlink(), 9, "head_missing"),
    "cut, and lose the head": (lambda old: (put(old[:5]), head().unlink()), 6, "head_missing"),
    "cut, and forge the head": (
        lambda old: cut_with_head(old, Ed25519PrivateKey.generate()),
        6,
        "head_forged",
    ),
    "a block as the head": (lambda old: head().write_bytes(old[-1]), 9, "head_forged"),
    "an older head": (older_head, 9, "head_stale"),
    "another key": (lambda old: signed_again(old, Ed25519PrivateKey.generate()), 1, "other_key"),
    "another key, published": (with_own_public_key, 1, "key_changed"),
    "lose the keys": (lambda old: shutil.rmtree(key_file("ledger").parent), 1, "key_missing"),
    "one by the holder": (one_by_the_holder, 5, "broken_link"),
}


@pytest.mark.parametrize("case", CASES)
def test_tampering_is_named_and_no_append_hides_it(chain, case):
    tamper, first_bad, reason = CASES[case]
    tamper(chain)
    found = call("ledger.verify")
    assert (found["ok"], found["first_bad"], found["reason"]) == (False, first_bad, reason)
    for work in (store.check_writable, add, add):
        work()
        assert verify_own()["first_bad"] == first_bad


def test_an_old_fault_does_not_hide_a_new_one(chain):
    head().unlink()
    add(4)
    change(11, lambda line: line.replace(b"ada", b"eve"))(all_lines())
    found = verify_own()
    faults = [(fault["block"], fault["reason"]) for fault in found["faults"]]
    assert (faults, found["blocks"]) == ([(9, "head_missing"), (11, "edited")], 12)


def test_the_public_key_outlives_the_private_one(carl, chain):
    key_file("ledger").unlink()
    assert verify_own()["ok"] and not key_file("ledger").exists()
    add()
    assert verify_own()["reason"] == "key_changed"
    found = carl("ledger", "verify", "--key", layout.public_key_file(), "--json")
    assert verdict(found) == (3, 9, "other_key")


def test_no_byte_of_a_block_or_a_head_is_free():
    add()
    (block,), signed, key = all_lines(), head().read_bytes(), verify_own()["key"]

    def variants(line):
        # This bit is also the case of a letter.
        return (line[:n] + bytes([line[n] ^ 0x20]) + line[n + 1 :] for n in range(len(line)))

    def first_bad(block, signed):
        return check(Source([block], signed), key, None, "given")["first_bad"]

    assert first_bad(block, signed) is None
    assert {first_bad(each, signed) for each in variants(block)} == {1}
    assert {first_bad(block, each) for each in variants(signed)} == {2}


def test_any_damage_is_found_at_the_first_line_that_differs(chain):
    signed = head().read_bytes()

    @settings(max_examples=80, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def holds(data):
        if data.draw(st.booleans()):
            new = data.draw(st.lists(st.sampled_from(chain), max_size=3))
            start = data.draw(st.integers(0, BLOCKS))
            new = [*chain[:start], *new, *chain[data.draw(st.integers(start, BLOCKS)) :]]
        else:
            whole = b"".join(chain)
            start = data.draw(st.integers(0, len(whole) - 1))
            end = start + data.draw(st.sampled_from([0, 1, 2, 700, len(whole)]))
            parts = (whole[:start] + data.draw(st.binary(max_size=2)) + whole[end:]).split(b"\n")
            new = [part + b"\n" for part in parts[:-1]] + [parts[-1]] * bool(parts[-1])
        put(new)
        head().write_bytes(signed)
        same = [a == b for a, b in zip([*chain, None], [*new, None], strict=False)]
        first_bad = None if new == chain else same.index(False) + 1
        assert verify_own()["first_bad"] == first_bad
        add()
        assert verify_own()["first_bad"] == first_bad

    holds()
