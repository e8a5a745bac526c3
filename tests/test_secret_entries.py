"""A secret that only its name gives away, inside JSON or YAML text."""

import pytest

from carl_core.redaction import redact


@pytest.mark.parametrize(
    "text",
    [
        """curl -d '{"user": "ada", "password": "VALUE"}' shop""",
        r'curl -d "{\"api_key\":\"VALUE\"}" shop',
        r'{"body": "{\"token\": \"VALUE\"}"}',
        "{'client_secret': 'VALUE'}",
        "echo 'password: VALUE'",
        "db:\r\n  user: ada\r\n  password: VALUE\r\n  port: 5432",
        "- access_token: VALUE  # for the shop",
        "{user: ada, passphrase: VALUE}",
    ],
)
def test_the_value_goes_and_the_rest_stays(text):
    assert redact(text.replace("VALUE", "k7Qm2xw9Zp")) == text.replace("VALUE", "[secret]")


@pytest.mark.parametrize(
    "text",
    [
        "Unexpected token: semicolon",
        "password: choose a long one",
        '{"eos_token": "<|im_end|>", "max_token": "1000000", "name": "adalovelace"}',
        "token: ${SHOP_TOKEN}",
        '{"secret": false, "password": null}',
    ],
)
def test_prose_and_other_entries_are_kept(text):
    assert redact(text) == text
