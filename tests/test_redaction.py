import base64
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carl_core import redaction
from carl_core.redaction import MASK, mask, redact, remember, spans

SECRET = "pâss \"w0rd'/+&\\\x7fhere"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_spellings", ())


def test_a_secret_is_masked_in_each_spelling():
    remember(SECRET)
    raw = SECRET.encode()
    escaped = [json.dumps(SECRET), json.dumps(SECRET, ensure_ascii=False), repr(SECRET)]
    for text in [SECRET, quote(SECRET), raw.hex(), *(each[1:-1] for each in escaped)]:
        assert mask(f"<{text}>") == f"<{MASK}>"
    for before in range(3):
        assert MASK in mask(base64.b64encode(b"x" * before + raw + b"tail").decode())


def test_stray_space_utf16_and_single_lines_hide_nothing():
    remember(" padded-value\n")
    remember("the first line of a key\nand the second line of it")
    assert mask("=padded-value;") == f"={MASK};"
    assert mask("padded-value".encode("utf-16-le").decode()) == f"{MASK}\0"
    assert mask("2: and the second line of it\r\n") == f"2: {MASK}\r\n"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("a hf_" + "a1" * 17 + " b", "a [secret] b"),
        ("https://me:pw@host/x?api_key=abc&n=1", "https://me:[secret]@host/x?api_key=[secret]&n=1"),
        ('"see \\"/x?token=abc\\""', '"see \\"/x?token=[secret]\\""'),
        ("Authorization: Bearer abc.def", "Authorization: Bearer [secret]"),
        (
            "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A\n\n"
            "MIIE\n-----END RSA PRIVATE KEY-----\nafter",
            "[secret]\nafter",
        ),
        ("a task-" + "b" * 40 + ", max_tokens=5", "a task-" + "b" * 40 + ", max_tokens=5"),
    ],
)
def test_credentials_are_known_by_their_look(text, left):
    assert mask(text) == left


@given(st.text("ab", min_size=6, max_size=8), st.lists(st.integers(0, 8), max_size=12))
def test_every_occurrence_is_covered_however_they_overlap(secret, cuts):
    redaction._spellings = ()
    remember(secret)
    text = "".join(secret[:cut] for cut in cuts)
    starts = [at for at in range(len(text)) if text.startswith(secret, at)]
    covered = {at for start, end in spans(text) for at in range(start, end)}
    assert covered == {at + n for at in starts for n in range(len(secret))}


def test_cutting_never_leaves_the_start_of_a_secret():
    secret = "Q" + "long-secret-" * 40 + "Z"
    remember(secret)
    for lead in (0, 1990):
        shown = redact("." * lead + secret * 40)
        assert "Q" not in shown and shown.endswith("characters]")


def test_no_thread_loses_anothers_secret():
    secrets = [f"value-{n:04}-end" for n in range(100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(remember, secrets))
    assert mask("".join(secrets)) == MASK * 100


@pytest.mark.parametrize(
    "unit",
    ["a", "eyJ", "eyJaaaaaaaaa.", "://", "://a:", "?a_", "sk-", "-----BEGIN PRIVATE KEY-----"],
)
def test_repetitive_text_is_got_through(unit):
    # With a quadratic search, this would take hours.
    remember("a" * 4000)
    assert mask(unit * (300_000 // len(unit)) + " \x01end").endswith("\x01end")
