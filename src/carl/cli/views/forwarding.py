"""`carl ledger replay`, `carl camp activity` and `carl contract`."""

from typing import Any

from rich.text import Text

from carl.cli.views.parts import (
    COLOURS,
    Arguments,
    Parts,
    View,
    columns,
    field,
    line,
    text,
    warnings,
)
from carl.cli.wording import counted, moment

Result = dict[str, Any]
AT_THE_CAMP = {
    "acknowledged": "has acknowledged the block",
    "waiting": "hasn't acknowledged the block yet. It is being sent; or run `carl ledger replay`",
    "refused": "doesn't have the block. `carl ledger replay` says why",
    "not_forwarded": "none has the block. With a login and consent: `carl ledger replay --all`",
}


def _replayed(result: Result, arguments: Arguments) -> Parts:
    sent = f"{counted(result['sent'], 'block')} and {counted(result['steps_sent'], 'step')}"
    yield field("Sent", line(f"{sent} to {result['url']}"))
    yield field("Camp", f"has acknowledged {counted(result['acknowledged'], 'block')} in all")
    if result["refused"]:
        yield field("Refused", text(counted(result["refused"], "block"), "bold red"))
    for each in result["refusals"]:
        yield field("", line(f"{each['message']} {each['hint'] or ''}"))
    if result["lost"]:
        lost = text(counted(result["lost"], "block"), "bold red")
        yield field("Lost", lost, ": gone from this machine's ledger before being sent")


def _activity(found: Result, arguments: Arguments) -> Parts:
    if arguments.get("step") is not None:
        yield from _step(found["steps"][0])
        return
    whose = f"Everyone in {found['org']}" if found["scope"] == "org" else "Your own steps"
    yield line(f"{whose}{':' if found['steps'] else ': none found.'}")
    rows = [
        (
            moment(it["time"]),
            *(it[name] for name in ("member", "actor", "action")),
            _outcome(it),
            it["block"] or "",
            it["id"][:8],
        )
        for it in found["steps"]
    ]
    headings = ("time", "member", "actor", "action", "outcome", "block", "step")
    yield from columns(headings, rows) if rows else ()
    for it in found["ledgers"]:
        held = f"{counted(it['blocks'], 'block')}, {it['first']} to {it['last']}"
        gaps = f", with {counted(it['gaps'], 'gap')}" * bool(it["gaps"])
        faults = [
            line(f", {kind} at block {it[f'{kind}_at']}", "bold red")
            for kind in ("forked", "damaged")
            if it[f"{kind}_at"]
        ]
        yield field("Ledger", line(f"{it['member']}, key {it['key'][:8]}: {held}{gaps}"), *faults)
    yield from warnings(found)


def _outcome(step: Result) -> Text:
    return line(step["outcome"], COLOURS.get(step["outcome"], "red"))


def _step(step: Result) -> Parts:
    yield field("Step", line(step["id"], "bold"), line(f", at {moment(step['time'])}"))
    yield field("Outcome", _outcome(step), line(f", after {step['duration']} s"))
    for name in ("member", "actor", "action", "chain", "facts"):
        yield field(name.capitalize(), line(step[name]))
    yield field("Signals", line(", ".join(step["signals"]) or "none"))
    if step["block"]:
        yield field("Block", line(f"{step['block']}, signed by {step['key']}"))
    if step["content"] is None:
        yield text("Its input and output weren't sent: that takes telemetry_content.", "dim")
    for name in ("input", "output", "error"):
        if (value := (step["content"] or {}).get(name)) is not None:
            yield field(name.capitalize(), line(value))


def _witness(it: Result) -> Parts:
    forged = [] if it["signed"] else [text(" (bad signature)", "bold red")]
    yield field("Block", line(f"{it['block']}, by {it['signer']} at {it['time']}"), *forged)
    if it["title"]:
        yield field("Title", line(it["title"]))
    if it["parties"]:
        yield field("Parties", line(it["parties"]))
    yield field("Camp", AT_THE_CAMP[it["camp"]])


def _signed(result: Result, arguments: Arguments) -> Parts:
    state = "was witnessed before" if result["already_signed"] else "is witnessed"
    yield field("Contract", line(result["name"], "bold"), f" {state}")
    yield field("SHA-256", line(result["sha256"]))
    yield from _witness(result)


def _verified(result: Result, arguments: Arguments) -> Parts:
    if result["ok"]:
        yield field("Contract", text("witnessed", "bold green"))
    else:
        yield field("Contract", text("not verified", "bold red"), f": {result['message']}")
    yield field("SHA-256", result["sha256"])
    for each in result["witnesses"]:
        yield from _witness(each)
    yield from warnings(result)


def _listed(found: list[Result], arguments: Arguments) -> Parts:
    rows = [
        (
            it["block"],
            f"{str(it['time'])[:16].replace('T', ' ')} UTC",
            it["signer"],
            it["title"] or it["name"],
            str(it["sha256"])[:12],
            it["camp"].replace("_", " ") if it["signed"] else text("bad signature", "bold red"),
        )
        for it in found
    ]
    if not rows:
        yield text("No contracts. Witness one with `carl contract sign FILE`.")
        return
    yield from columns(("block", "time", "signer", "contract", "sha256", "camp"), rows)


VIEWS: dict[str, View] = {
    "ledger.replay": _replayed,
    "camp.activity": _activity,
    "contract.sign": _signed,
    "contract.verify": _verified,
    "contract.list": _listed,
}
