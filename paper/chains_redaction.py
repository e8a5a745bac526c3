"""Random secrets in commands that the gate refuses, and whether the ledger then holds them."""

import base64
import json
import os
import random
import string
from collections.abc import Callable

from carl.runtime.ledger import layout
from paper.chains_scene import scene

SEEDS = range(5)
Spelling = Callable[[str], str]
FORMS: dict[str, tuple[str, Spelling]] = {
    "with a provider's prefix, such as `hf_`": ("login hf_{}", str),
    "`DB_PASSWORD=…`": ("DB_PASSWORD={} migrate", str),
    "`--token …`": ("deploy --token {}", str),
    "in a URL": ("psql postgres://ada:{}@db/shop", str),
    "in an `Authorization` header": ("curl -H 'Authorization: Bearer {}' shop", str),
    'in JSON text, as `"password": "…"`': ("""echo '{{"password": "{}"}}'""", str),
    "in YAML text, as `password: …`": ("echo 'password: {}'", str),
    "a bare word": ("login ada {}", str),
    "in Base64": ("echo {}", lambda it: base64.b64encode(it.encode()).decode()),
    "in two halves": ("echo {}", lambda it: f"{it[:17]} {it[17:]}"),
    "backwards": ("echo {}", lambda it: it[::-1]),
}


def measure() -> dict[str, dict[str, int]]:
    """How many were left whole, of those that CARL had seen in its environment and of the rest."""
    left = {form: {"known": 0, "unknown": 0} for form in FORMS}
    with scene({}) as agent:
        for form, (command, spell) in FORMS.items():
            for kind in ("known", "unknown"):
                for seed in SEEDS:
                    chance = random.Random(f"{form} {kind} {seed}")
                    secret = "".join(chance.choices(string.ascii_letters + string.digits, k=34))
                    os.environ["SHOP_TOKEN"] = secret if kind == "known" else ""
                    argv = ["sh", "-c", command.format(spell(secret))]
                    step = agent.step("process.run", approved=False, argv=argv)
                    last = (layout.folder() / layout.CHAIN).read_text().splitlines()[-1]
                    assert json.loads(last)["step"]["id"] == step.id and step.input["argv"]
                    left[form][kind] += spell(secret) in last
    return left
