"""`carl contract sign`, `verify` and `list`. They need no camp."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from carl.camp.forwarding import outbox
from carl.runtime import recording
from carl.runtime.ledger import layout, verification
from carl.runtime.ledger.browsing import Block, Browser
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import InputError
from carl_core.hashing import hash_file
from carl_core.paths import located
from carl_core.redaction import redact

Result = dict[str, Any]
FORMAT, ACTION = 1, "contract.witness"
LONGEST_TEXT, MOST_PARTIES = 200, 20
File = Annotated[str, About("The agreement: any file.", positional=True)]
REASONS = {
    "not_witnessed": "No block witnesses these bytes.",
    "changed": "A file of this name was witnessed, but with other bytes.",
    "ledger_broken": "The ledger is broken at block {first_bad}, so it can't vouch for this one.",
}


def _reading(*more: Use) -> Callable[[Context, Mapping[str, Any]], Iterator[Use]]:
    def uses(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
        yield Use("read", located(arguments["file"], context.cwd))
        yield from more

    return uses


@operation(_reading(Use("write")))
def sign(
    context: Context,
    file: File,
    title: Annotated[str | None, About("What to list it as.", metavar="TEXT")] = None,
    parties: Annotated[
        Sequence[str], About("Who it is between; may be repeated.", "--party", "NAME")
    ] = (),
) -> Result:
    texts = [title or "", *parties]
    if len(parties) > MOST_PARTIES or any(len(each) > LONGEST_TEXT for each in texts):
        message = f"A contract has up to {MOST_PARTIES} parties. A title or a name is at most "
        hint = "The rest belongs in the file."
        raise InputError("carl.usage.invalid", f"{message}{LONGEST_TEXT} characters.", hint)
    path = _agreement(context, file)
    terms = {"name": path.name, "title": title, "parties": [*parties]}
    about = {"sha256": hash_file(path), "bytes": path.stat().st_size}
    same = {**redact(terms), **about, "signer": context.principal.label, "signed": True}
    if earlier := [it for it in _witnessed(context) if same.items() <= it.items()]:
        return earlier[0] | {"already_signed": True}
    # A step of its own: the gate's is written too late to be reported, and may fail unnoticed.
    with replace(context.chain, keep=recording.keep).step(ACTION, terms) as draft:
        draft.output, draft.details = about, {"effects": ["write"], "contract": FORMAT}
    with layout.snapshot(layout.folder()) as chain:
        block = Browser(chain, verification.own_key(), {"id": draft.id}, None).latest(1)[0]
    return _described(block) | {"already_signed": False}


@operation(_reading(), exit_code=lambda result: 0 if result["ok"] else 3)
def verify(context: Context, file: File) -> Result:
    path = _agreement(context, file)
    digest, known = hash_file(path), _witnessed(None)
    witnesses = [it for it in known if it["sha256"] == digest]
    first_bad = verification.verify_own()["first_bad"]
    reason, warnings = None, []
    if not witnesses:
        reason = "changed" if any(it["name"] == path.name for it in known) else "not_witnessed"
    # A block that the key's holder has changed shows only at the next one's link.
    elif first_bad and not any(it["signed"] and it["block"] + 1 < first_bad for it in witnesses):
        reason = "ledger_broken"
    if first_bad and reason != "ledger_broken":
        message = f"The ledger is broken at block {first_bad}. Run `carl ledger verify`."
        warnings.append({"code": "carl.ledger.broken", "message": message})
    return {
        "ok": reason is None,
        "sha256": digest,
        "reason": reason,
        "message": reason and REASONS[reason].format(first_bad=first_bad),
        "acknowledged": any(it["acknowledged"] for it in witnesses),
        "witnesses": witnesses,
        "warnings": warnings,
    }


@operation({"read"}, looks_at_record=True)
def list_contracts(context: Context) -> list[Result]:
    return _witnessed(context)


def _agreement(context: Context, file: str) -> Path:
    path = located(file, context.cwd)
    if not path.is_file():
        what = "is not a file" if path.exists() else "doesn't exist"
        raise InputError("carl.contract.not_found", f"{path} {what}.", "Name the agreement's file.")
    if not path.stat().st_size:
        raise InputError("carl.contract.empty", f"{path} is empty.", "Save the agreement first.")
    return path


def _witnessed(context: Context | None) -> list[Result]:
    """Oldest first. With an agent's context, only its own session's."""
    is_agent = context and context.principal.is_agent
    session = (context.principal.session or "") if context and is_agent else None
    with layout.snapshot(layout.folder()) as chain:
        browser = Browser(chain, verification.own_key(), {"action": ACTION}, session)
        blocks = browser.latest(sys.maxsize)
    # A model that calls a tool of this name leaves a block too, but can't give it details.
    return [_described(it) for it in blocks if _part(it, "details").get("contract") == FORMAT]


def _described(block: Block) -> Result:
    step, terms, about = block["step"], _part(block, "input"), _part(block, "output")
    state = outbox.state_of(str(step.get("id"))) if block["signed"] else "not_forwarded"
    return {
        **{name: about.get(name) for name in ("sha256", "bytes")},
        **{name: terms.get(name) for name in ("name", "title", "parties")},
        "signer": step.get("actor"),
        "time": block.get("time"),
        "block": block["number"],
        "hash": block["hash"],
        "step": step.get("id"),
        "signed": block["signed"],
        "camp": state,
        "acknowledged": state == "acknowledged",
    }


def _part(block: Block, name: str) -> Mapping[str, Any]:
    """An edited block may hold anything."""
    part = block["step"].get(name)
    return part if isinstance(part, Mapping) else {}
