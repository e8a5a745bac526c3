"""Who may deploy a better prompt. It is a rule of the policy, and so is signed with it."""

import json
import re
from typing import Literal, get_args

from carl.runtime.access.policy import store
from carl.runtime.access.policy.store import Policy
from carl_core.errors import InputError
from carl_core.redaction import excerpt

Level = Literal["human", "supervised", "auto"]
LEVELS: tuple[Level, ...] = get_args(Level)
ANNOTATION = "autonomy"
_RULE = """@id("autonomy")
@autonomy("LEVEL")
permit (principal is Agent, action == Action::"approve", resource)
when { ["evolve.approve", "evolve.reject"].contains(context.operation) };
"""


def _said(text: str) -> list[tuple[str | None, str]]:
    """Each level that is given, with its rule's effect."""
    if ANNOTATION not in text:
        return []
    import cedarpy

    parsed = json.loads(cedarpy.policies_to_json_str(text))
    return [
        (rule["annotations"][ANNOTATION], rule["effect"])
        for rule in parsed["staticPolicies"].values()
        if ANNOTATION in rule.get("annotations", {})
    ]


def faults(text: str) -> list[str]:
    """Of a text that is valid Cedar."""
    said = _said(text)
    if len(said) > 1:
        return ["more than one rule has @autonomy"]
    if said and (said[0][0] not in LEVELS or said[0][1] != "permit"):
        return [f"@autonomy belongs on a permit, with one of {', '.join(LEVELS)}"]
    return []


def level_of(policy: Policy) -> Level:
    said = _said(policy.text)
    return next((level for level in LEVELS if said == [(level, "permit")]), "human")


def level() -> Level:
    return level_of(store.in_force())


def with_level(policy: Policy, wanted: str) -> Policy | None:
    """The rest is kept as it is written. None is the default policy."""
    from carl.runtime.access.policy import cedar

    if wanted not in LEVELS:
        message = f"There is no autonomy level '{excerpt(wanted, 40)}'."
        raise InputError("carl.usage.invalid", message, f"Give one of {', '.join(LEVELS)}.")
    text = "".join(_without_level(rule) for _, rule in cedar.rules_in(policy.text))
    if text != policy.text or wanted != "human":
        text = f"{text.rstrip()}\n"
    if wanted != "human":
        text = f"{text}\n{_RULE.replace('LEVEL', wanted)}"
    return None if text == store.default().text else Policy(text)


def _without_level(rule: str) -> str:
    if not _said(rule):
        return rule
    # The comments above it may be about something else.
    above = re.match(r"(?:\s*+//[^\n\r]*+)*+", rule)
    return f"{above[0]}\n" if above and above[0] else ""
