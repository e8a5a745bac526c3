"""`carl identity`, `approval`, `allowance`, `consent`, `ledger policy` and `trace`."""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text, word
from carl.cli.wording import moment
from carl.runtime.access.wording import in_words
from carl.runtime.consent import FLAGS
from carl.runtime.operation import Effect, Use


def _when(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


def _table(headings: str, rows: Iterable[Sequence[object]], if_none: str) -> Parts:
    found = list(rows)
    yield from columns(headings.split(", "), found) if found else [text(if_none)]


def _short(id: str) -> str:
    """A prefix serves for a random id. One that the user chose is kept whole."""
    return id[:8] if re.fullmatch("[0-9a-f]{16}", id) else id


def _identity(found: dict[str, Any], arguments: Arguments) -> Parts:
    yield field(
        "You are", text(found["name"], "bold"), f", a{'n' * bool(found['id'])} {found['kind']}"
    )
    if found["id"]:
        yield field("Project", line(found["project"]))
        yield field("Session", found["session"])
        yield field("Expires", _when(found["expires"]))
        yield field("May call", ", ".join(found["tools"]) or "nothing")


def _identities(found: list[dict[str, Any]], arguments: Arguments) -> Parts:
    rows = (
        (
            it["id"][:8],
            it["name"],
            word(it["status"]),
            _short(it["session"]),
            moment(it["expires"]),
            it["project"],
        )
        for it in found
    )
    none = "No agent has an identity. Make one with `carl identity issue NAME`."
    yield from _table("id, agent, status, session, expires, project", rows, none)


def _token(made: dict[str, Any], arguments: Arguments) -> Parts:
    # Alone, so that a shell can capture it.
    yield text(made["access_token"])


def request_in_full(request: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Request", text(request["id"], "bold"), "  ", word(request["status"]))
    yield field("From", line(f"{request['actor']}, in {request['cwd']}"))
    yield field("Call", text(request["operation"], "bold"))
    for name in request["chosen"]:
        yield from _argument(name, request["arguments"][name])
    for row in request.get("preview", "").splitlines():
        yield field("", text("│ ", "dim"), text(row))
    if request["partly_hidden"]:
        yield field("Warning", text("Part of it looks like a secret, and is not shown.", "red"))
    for need in request["needs"]:
        yield field("Needs to", line(need, "yellow"))
    for target, effects in _touched(request).items():
        yield field("Touches", line(f"{target} ({', '.join(effects)})"))
    if request["decided_by"]:
        yield field("Answered", line(f"by {request['decided_by']}. {request['comment'] or ''}"))


def _touched(request: dict[str, Any]) -> dict[str, list[Effect]]:
    """Each path or host once, unless a need has said all that is done to it."""
    touched: dict[str, list[Effect]] = {}
    for use in request["uses"]:
        if (target := use.get("path") or use.get("host")) and target != "/":
            touched[target] = [*dict.fromkeys([*touched.get(target, ()), use["effect"]])]

    def is_said(target: str, effect: Effect) -> bool:
        words = in_words(Use(effect), {"path": target, "host": "", "place": ""})
        return any(need == words or need.startswith(f"{words} (") for need in request["needs"])

    return {
        target: effects
        for target, effects in touched.items()
        if not all(is_said(target, it) for it in {*effects} - {"read"} or effects)
    }


def _argument(name: str, value: Any) -> Parts:
    """Code is shown as its lines, behind a bar so that none can pass for another field."""
    values = value if isinstance(value, list) else [value]
    if not any(isinstance(each, str) and "\n" in each for each in values):
        yield field("", line(f"{name}: "), line(value))
        return
    for each in values:
        yield field("", line(f"{name}:"))
        yield from (field("", text("│ ", "dim"), text(row)) for row in each.split("\n"))


def _requests(found: list[dict[str, Any]], arguments: Arguments) -> Parts:
    for request in reversed(found):
        yield from request_in_full(request, arguments)
        yield text("")
    waiting = any(request["status"] == "pending" for request in found)
    how = "Answer with `carl approval approve ID`, or `reject ID --comment TEXT`."
    yield text(how if waiting else "Nothing waits for approval.", "dim" if waiting else "")


def _allowances(found: Any, arguments: Arguments) -> Parts:
    rows = (
        (
            it["id"][:8],
            _short(it["session"]),
            ", ".join(it["agents"]),
            "revoked" if it["revoked"] else ", ".join(it["for"]),
            f"{round(it['minutes_left'], 2):g} of {it['minutes']:g}" if it["minutes"] else "",
            f"${it['dollars_left']} of ${it['dollars']}" if "spend" in it["for"] else "",
        )
        for it in (found if isinstance(found, list) else [found])
    )
    yield from _table(
        "id, session, agents, for, minutes left, dollars left", rows, "No allowances."
    )


def _consent(flags: dict[str, bool], arguments: Arguments) -> Parts:
    rows = ((flag, "on" if on else "off", FLAGS[flag]) for flag, on in flags.items())
    yield from _table("flag, is, when on", rows, "")


def _policy(policy: dict[str, Any], arguments: Arguments) -> Parts:
    # All of it is Cedar, so that it can be saved, edited and set.
    yield text(policy["text"].replace("\r\n", "\n").rstrip())
    fixed = ["These hold too, whatever the policy says:", *policy["always"].splitlines()]
    level = f"The autonomy level is {policy['autonomy']}."
    yield text("\n" + "\n".join(f"// {each}" for each in [level, *fixed]), "dim")


def _checked(result: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Policy", line(result["file"] or "the default"), ": valid")
    if decision := result["decision"]:
        target = result["target"]
        if target["place"] != "none":
            yield field("Target", line(f"{target['path'] or target['host']} ({target['place']})"))
        why = f"by {', '.join(result['rules'])}" if result["rules"] else "since no rule permits it"
        yield field("Decision", word(decision), line(f", {why}"))


def _policy_set(result: dict[str, Any], arguments: Arguments) -> Parts:
    which = "The default policy" if result["default"] else f"Policy {result['sha256'][:12]}"
    yield text(f"{which} is in force, and the change is in the ledger.")
    yield text(f"Its autonomy level is {result['autonomy']}.")


def _steps(steps: list[dict[str, Any]], arguments: Arguments) -> Parts:
    rows = (
        (
            step["id"][:8],
            moment(step["time"]),
            step["actor"],
            "· " * bool(step["parent"]) + step["action"],
            word(step["outcome"]),
            f"{step['duration']:.1f} s",
            _short(step["chain"]),
        )
        for step in steps
    )
    yield from _table("step, began, actor, action, outcome, took, chain", rows, "No steps.")


def _step(step: dict[str, Any], arguments: Arguments) -> Parts:
    yield field("Step", text(step["id"], "bold"), line(f", in chain {step['chain']}"))
    yield field("Action", line(step["action"], "bold"), line(f", by {step['actor']}"))
    took = f", begun {_when(step['time'])}, in {step['duration']:.2f} s"
    yield field("Outcome", word(step["outcome"]), took)
    if error := step["error"]:
        yield field("Error", line(f"{error.get('message', '')} [{error['code']}]"))
    for use in step["details"].get("uses") or ():
        yield field("Use", line(" ".join(map(str, use.values())) if isinstance(use, dict) else use))
    if authority := step["details"].get("authority"):
        yield field("Authority", line(authority))
    for name in ("input", "output", "coherence"):
        if step[name]:
            yield field(name.capitalize(), text(json.dumps(step[name], ensure_ascii=False)))
    for inner in step["within"]:
        yield field("Within", line(f"{inner['id'][:8]} {inner['action']} "), word(inner["outcome"]))


VIEWS: dict[str, View] = {
    "identity.show": _identity,
    "identity.list": _identities,
    "identity.issue": _token,
    "identity.delegate": _token,
    "identity.revoke": _identities,
    "approval.list": _requests,
    "approval.approve": request_in_full,
    "approval.reject": request_in_full,
    "allowance.list": _allowances,
    "allowance.grant": _allowances,
    "allowance.revoke": _allowances,
    "consent.show": _consent,
    "consent.set": _consent,
    "ledger.policy.show": _policy,
    "ledger.policy.check": _checked,
    "ledger.policy.set": _policy_set,
    "trace.list": _steps,
    "trace.show": _step,
}
