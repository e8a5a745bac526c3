import base64
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from carl_core import redaction
from carl_core.redaction import MASK, excerpt, mask, mask_all, redact, remember, spans

SECRET = "pâss \"w0rd'/+&\\\x7fhere"


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_spellings", ())
    monkeypatch.setattr(redaction, "_keys", frozenset())
    monkeypatch.setattr(redaction, "_numbers", frozenset())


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


def test_an_excerpt_is_masked_before_it_is_cut():
    remember(SECRET)
    assert excerpt(f"is {SECRET}", 9) == f"is {MASK}"
    assert excerpt("plain words", 5) == "plain"


def test_a_key_that_a_library_shortened_is_known_by_either_end():
    remember(key := "Zq7" + "".join(f"{n}x" for n in range(18)))
    remember(path := "/home/someone/projects/keys/id")
    assert mask(f"got '{key[:25]} ... {key[-24:]}'") == f"got '{MASK} ... {MASK}'"
    assert mask(key[:21]) == mask(key[:20] + "W")
    assert mask(path[:-3]) == path[:-3]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("errors", ["replace", "surrogateescape"])
def test_a_secret_with_accents_is_found_in_windows_encodings(encoding, errors):
    remember(secret := "pässwörd-€-geheim")
    text = f"a {secret} b".encode(encoding).decode(errors=errors)
    assert mask(text).replace("\0", "") == f"a {MASK} b"


def test_a_secret_is_found_as_a_number_and_between_colours():
    remember("0483920175")
    numbers = [483920175, 483920175.0, 7, True]
    assert mask_all(numbers) == redact(numbers) == [MASK, MASK, 7, True]
    red, plain = "\x1b[01;31m\x1b[K", "\x1b[m\x1b[K"
    assert mask(f"{red}n={plain}048{red}39{plain}20175{red}!") == f"{red}n={plain}{MASK}{red}!"


@pytest.mark.parametrize(
    "code",
    [
        'f"postgresql://{user}:{password}@{host}"',
        'f"{base}?key={api_key}&page_token={nxt}"',
        """f'{base}?key={os.environ["KEY"]}'""",
        "redis://${USER:-me}:${PASS}@db redis://$USER:$PASS@db curl x?token=$TOKEN&sig=$(sign)",
        '"db://%s:%s@h?key=%(key)s" db://me:%PASS%@h db://me:<your-password>@h ?key={{ key }}',
        '"db://"+user+":"+word+"@h" {"url":"http://localhost:80","to":"a@b.c"}',
        'line.startswith("-----BEGIN PRIVATE KEY-----")',
    ],
)
def test_source_code_without_a_secret_is_left_alone(code):
    assert mask(code) == code


@pytest.mark.parametrize("password", ["%40bc%21", "$3cret", "$ab!cd", "a{b}c", "<open"])
def test_a_password_with_a_placeholders_characters_is_still_masked(password):
    assert mask(f"db://me:{password}@host") == f"db://me:{MASK}@host"


@pytest.mark.parametrize(
    "command",
    [
        "PGPASSWORD=# MYSQL_PWD=# db.password=# psql",
        "tool --password # --token=# --api-key # --secret # -v",
        "curl -u bob:# --user=bob:# -H X-Api-Key:# url",
        "docker --env=DB_PASSWORD=# -e OPENAI_KEY=#",
        "max_new_tokens=16 training.token_budget=1 --eos-token END --no-password db token=true",
        "carl --secret HF_TOKEN=mine --secret=HF_TOKEN=mine -u 1000:1000 -u main.py",
        "TOKEN=$(cat file) --token $HF_TOKEN --token --verbose",
    ],
)
def test_a_record_loses_what_is_named_as_a_secret(command):
    given, kept = command.replace("#", "hunter2"), command.replace("#", MASK)
    assert redact(given.split()) == kept.split()
    assert redact(["sh", "-c", given]) == ["sh", "-c", kept]
    assert mask(given) == given


def test_a_named_secret_may_hold_spaces_and_a_reference_is_none():
    given = {"env": ["A_PASSWORD=two words"], "secrets": ["HF_TOKEN=hf"], "code": "token='a b' c"}
    assert redact(given) == given | {"env": [f"A_PASSWORD={MASK}"], "code": f"token='{MASK}' c"}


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
