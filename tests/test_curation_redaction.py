"""Personal data is found where it is, and not where it isn't."""

import json
from pathlib import Path

import pytest

from carl_core.personal import scrubbed
from tests.test_curation import curate, lineage, rows_of  # noqa: F401 - `curate` is a fixture

# Each line is a text, with what must go in braces.
PERSONAL = {
    "EMAIL": """
        Write to {jane.doe+tag@mail.example.co.uk}.
        <{o'brien@example.org}>, or mailto:{A_B@EXAMPLE.COM}?subject=hi
        '{josé@correo.example.es}'
        请联系{li.wei@example.cn}谢谢
        {sam@example.com}(work)""",
    "PHONE": """
        It's {(415) 555-0132}, {415-555-0132} or {415.555.0132}.
        Try {+1 415 555 0132} or {1-800-555-0199} or {+14155550132} or {+1 (415) 555-0132}
        {555-123-4567}
        Leave word on {415 555 0132} tonight
        London {+44 20 7946 0958}, {+44 (0)20 7946 0958}, {020 7946 0958} or {07700 900123}
        Paris {+33 6 39 98 12 34} ou {06 39 98 12 34}
        {+91 98765 43210} and {+49 30 901820}
        Call me on {4155550132}. My phone number is {555-0132}.
        Tel: {030 1234 5678}
        About order 12, call {415-555-0132} 3 times
        Room 12 {415-555-0132} {+44 20 7946 0958}
        1 - {415-555-0132}
        {415-555-0132}/{415-555-0133},{415-555-0134}
        Thanks for your order. {415-555-0132} is ours
        电话{415-555-0132}谢谢""",
    "SSN": """
        I am {219-09-9999}.
        SSN: {219099999}, social security number is {219 09 9999}""",
    "CARD": """
        {4111 1111 1111 1111}, {4111-1111-1111-1111} and {5555555555554444}
        Amex {3782 822463 10005} or {378282246310005}
        {4111 1111 1111 1111} 123 is on the back, until 12/29
        Which did you use for the order? {4111111111111111}
        In 2024 {4111 1111 1111 1111} was lost""",
    "IP": """
        Seen at {203.0.113.42}, {192.168.1.1}:8080 and http://{10.0.0.5}/admin.
        The server is {8.8.8.8}
        {10.0.0.1}-{10.0.0.9}
        {2001:db8:85a3::8a2e:370:7334} or [{2001:db8::1}]:443 or {fe80::1}%eth0.
        addr:{2001:0db8:0000:0000:0000:ff00:0042:8329}, {::ffff:203.0.113.42}""",
    "DATE_OF_BIRTH": """
        I was born on {March 4, 1990}, and moved on March 5, 2001.
        DOB: {04/03/1990}; D.O.B. {4.3.90}; date of birth is {1990-03-04}
        She was born in Leeds on {4th of March 1990}.
        Birthday: {4 Mar 1990}, birthdate (dd/mm/yyyy): {04-Mar-1990}
        {04/03/1990} is my date of birth""",
}

INNOCENT = """
    500-200-1000=-700, and 2 + 123-456-7890 is negative
    The total is 1,234,567,890 or 1234567890, and 5+12345678901 = 12345678906
    x = 0.4111111111111111 and pi = 3.141592653589793
    [100 200 3000] and 12 415 555 1234 17 99
    The scores were 100 200 3000
    Order 415-555-0132 shipped; invoice #219-09-9999; tracking number: 4111111111111111
    Order 112-1234567-1234567, ISBN 978-0-306-40615-7, ISBN 0-306-40615-2
    4111 1111 1111 1112 fails the check, and 000-12-3456 was never issued
    version 10.2.14.1, v2.10.3.4, numpy==1.26.4.1, Chrome/120.0.0.0, 1.2.3.4, lib-4.12.0.1
    1.3.6.1.4.1.311, 999.1.1.1, 127.0.0.1, 0.0.0.0, 255.255.255.0 and ::1
    a[1::2], a[2000::2], std::vector, face::add, 12:30:45, 00:1a:2b:3c:4d:5e
    git@github.com:user/repo.git, icon@2x.png, react@18.2.0, @app.route, x@self.weight, W@x.dot(y)
    We met on 2024-03-04 at 10:15, on 03/04/2024, on March 4, 2024 and on 01.02.2020 10:30
    She was born in 1990 and hired on 03/04/2015. His birthday party is on 4 March 2025.
    550e8400-e29b-41d4-a716-446655440000 at 1700000000000 or 1700000000
    The call centre took 1234567 calls; call on 2024-03-04; a phone is 1299.99999
    The change was +1500000000, or +12.345678901
"""


def lines(block):
    return [line.strip() for line in block.strip().splitlines()]


@pytest.mark.parametrize("kind", PERSONAL)
def test_each_kind_is_found_as_people_write_it(kind):
    for line in lines(PERSONAL[kind]):
        pieces = line.replace("}", "{").split("{")
        assert scrubbed("".join(pieces)) == f"[{kind}]".join(pieces[::2])


@pytest.mark.parametrize("line", lines(INNOCENT))
def test_maths_code_versions_dates_and_order_numbers_stay(line):
    assert scrubbed(line) == line


def test_nothing_that_is_written_holds_personal_data(curate):  # noqa: F811
    secrets = ["ann@example.com", "415-555-0132", "219-09-9999", "4111111111111111"]
    secrets += ["203.0.113.42", "1990-03-04", "4155550199", "1985-06-07", "bo@example.com"]
    arguments = json.dumps({"note": "to:\nann@example.com", "card": 4111111111111111})
    call = {"type": "function", "function": {"name": "pay", "arguments": arguments}}
    chat = {
        "messages": [
            {"role": "system", "content": "The caller is at 203.0.113.42."},
            {"role": "user", "content": "Pay my bill"},
            {"role": "assistant", "content": "What is your date of birth?"},
            {"role": "user", "content": "1990-03-04"},
            {"role": "assistant", "content": "Thanks: 1990-03-04", "tool_calls": [call]},
            {"role": "tool", "content": '{"ssn": "219-09-9999"}'},
            {"role": "assistant", "content": "Paid on 2024-01-02."},
        ],
        "tools": [{"name": "pay", "description": "Ask 415-555-0132 first"}],
        "customer": {"mobilePhone": 4155550199, "dob": "1985-06-07", "bo@example.com": 1},
    }
    other = {"messages": [{"role": "user", "content": "I am ann@example.com, drop me"}]}
    drop = {"pattern": {"drop": r"ann@example\.com, drop"}}
    done = curate([chat, other], [drop, "redact"], name="bo@example.com calls.jsonl")
    files = [Path(done.json[key]) for key in ("data", "card", "lineage")]
    written = "".join(file.read_text() for file in [*files, Path("out/.curation.json")])
    shown = (written + done.out + done.err).replace("\\", "")
    assert [secret for secret in secrets if secret in shown] == []
    (row,) = rows_of(done)
    assert row["messages"][-1]["content"] == "Paid on 2024-01-02."
    kept = row["messages"][4]["tool_calls"][0]["function"]["arguments"]
    kept = json.loads(kept) if isinstance(kept, str) else kept
    assert kept == {"note": "to:\n[EMAIL]", "card": "[CARD]"}
    first = lineage(done)[0]
    counts = {"card": 1, "date_of_birth": 2, "email": 2, "ip": 1, "phone": 2, "ssn": 1}
    assert first["redactions"] == counts
    assert first["id_before"] != first["id_after"]


def test_pairs_answers_and_documents_are_redacted(curate):  # noqa: F811
    pairs = [
        {"prompt": "Who?", "chosen": "Ask a@example.com", "rejected": "Ring 415-555-0132"},
        {"prompt": "Who else?", "chosen": "a@example.com", "rejected": "b@example.com"},
    ]
    done = curate(pairs, ["redact"])
    assert rows_of(done) == [
        {"prompt": "Who?", "chosen": "Ask [EMAIL]", "rejected": "Ring [PHONE]"}
    ]
    assert "same once redacted" in lineage(done)[1]["reason"]

    done = curate(
        [{"name": "Ann", "dob": "1990-03-04"}], ["redact"], "--columns", "prompt=name,answer=dob"
    )
    assert "1990" not in Path(done.json["data"]).read_text()
    assert lineage(done)[0]["notes"] == ["its answer was redacted"]

    only_email = [{"redact": {"kinds": "email"}}]
    done = curate([{"text": "a@example.com or 415-555-0132"}], only_email)
    assert rows_of(done) == [{"text": "[EMAIL] or 415-555-0132"}]
