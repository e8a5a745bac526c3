"""`carl ledger policy show`, `check` and `set`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, cast

from carl.runtime import texts
from carl.runtime.access import places
from carl.runtime.access.allowances import parse_dollars
from carl.runtime.access.policy import autonomy, cedar, store
from carl.runtime.access.tools import HOST_CALL
from carl.runtime.addresses import is_private
from carl.runtime.index import require_known
from carl.runtime.manual import page
from carl.runtime.operation import EFFECTS, About, Context, Effect, Event, Use, operation
from carl.runtime.principal import Principal, person
from carl_core.errors import InputError


def _path(context: Context, given: str) -> Path:
    return context.cwd / Path(given).expanduser()


def _reads_file(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("read", _path(context, arguments["file"]) if arguments["file"] else None)


def _invalid(file: Path, fault: str, hint: str) -> InputError:
    return InputError("carl.policy.invalid", f"{file}: {fault}.", hint)


def _load(file: Path) -> store.Policy:
    if not file.is_file():
        raise _invalid(file, "there is no such file", "Start from `carl ledger policy show`.")
    with file.open("rb") as opened:
        raw = opened.read(cedar.MAX_BYTES + 1)
    if len(raw) > cedar.MAX_BYTES:
        raise _invalid(file, "a policy may be at most 1 MiB", "Shorten it.")
    try:
        text = texts.decoded(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise _invalid(file, f"line {line} is not UTF-8", "Save it as UTF-8.") from error
    if faults := cedar.faults(text) or autonomy.faults(text):
        hint = f"The policy in force is unchanged. {page('gate.md')} lists what a rule can test."
        raise _invalid(file, "; ".join(faults[:3]), hint)
    return store.Policy(text, file)


def _described(policy: store.Policy) -> dict[str, Any]:
    file = policy.file and str(policy.file)
    told = {"default": file is None, "sha256": policy.sha256, "file": file}
    return told | {"autonomy": autonomy.level_of(policy)}


@operation({"read"}, looks_at_record=True)
def show(context: Context) -> dict[str, Any]:
    policy = store.in_force()
    return _described(policy) | {"text": policy.text, "always": store.ALWAYS.read_text("utf-8")}


@operation(
    _reads_file,
    exit_code=lambda result: 0 if result["decision"] in (None, "allow") else 3,
    looks_at_record=True,
)
def check(
    context: Context,
    file: Annotated[
        str | None, About("A policy to try. By default, the one in force.", positional=True)
    ] = None,
    principal: Annotated[str, About("`person`, or an agent's name.", metavar="WHO")] = "agent",
    operation: Annotated[str | None, About("Such as data.convert.", metavar="OP")] = None,
    effect: Annotated[str | None, About(f"{', '.join(EFFECTS)}.", metavar="EFFECT")] = None,
    path: Annotated[str | None, About("What it is on.", metavar="PATH")] = None,
    host: Annotated[str | None, About("What it reaches.", metavar="HOST")] = None,
    private: Annotated[bool, About("Suppose that the host's name has a private address.")] = False,
    amount: Annotated[str | None, About("What it spends.", metavar="USD")] = None,
    allowance: Annotated[bool, About("Suppose that an allowance covers it.")] = False,
    tool: Annotated[str | None, About("Another host's tool, such as Bash.", metavar="NAME")] = None,
) -> dict[str, Any]:
    policy = _load(_path(context, file)) if file else store.in_force()
    result: dict[str, Any] = _described(policy) | {
        "valid": True,
        "decision": None,
        "rules": [],
        "target": None,
    }
    if effect not in EFFECTS and any((effect, operation, path, host, amount, allowance, tool)):
        raise InputError(
            "carl.usage.invalid",
            f"There is no effect '{effect}'." if effect else "A request has an effect.",
            f"Pass --effect, with one of {', '.join(EFFECTS)}.",
        )
    if effect is None:
        return result
    if operation:
        require_known(operation)
    project = places.project_of(context)
    name = principal.removeprefix("agent:")
    agent = Principal("agent", name, session="", parent="parent" if "/" in name else None)
    who = person() if principal in ("person", person().label) else agent
    dollars = parse_dollars(amount or "0", "--amount")
    use = Use(
        cast(Effect, effect),
        _path(context, path) if path else None,
        host,
        private or is_private(host or ""),
        dollars,
    )
    target = places.Places(project).target(use)
    asked = (policy, who, operation or (HOST_CALL if tool else ""), use, target)
    found = cedar.decide(*asked, has_allowance=allowance, tool=tool or "")
    return result | {"decision": found.verdict, "rules": list(found.rules), "target": target}


def _set_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Effect | Use]:
    yield "govern"
    yield from _reads_file(context, arguments)


@operation(_set_effects)
def set_policy(
    context: Context,
    file: Annotated[str | None, About("The whole policy, in Cedar.", positional=True)] = None,
    default: Annotated[bool, About("Go back to the default policy.")] = False,
    level: Annotated[
        str | None,
        About("Who deploys a better prompt: human, supervised or auto.", "--autonomy", "LEVEL"),
    ] = None,
) -> dict[str, Any]:
    """--autonomy alone keeps the rest of the policy in force."""
    if (file and default) or not (file or default or level is not None):
        raise InputError(
            "carl.usage.invalid",
            "Give either a file or --default, or only --autonomy.",
            "To start one: `carl ledger policy show > policy.cedar`.",
        )
    policy, previous = _load(_path(context, file)) if file else None, store.chosen_hash()
    if level is not None:
        start = policy or (store.default() if default else store.in_force())
        policy = autonomy.with_level(start, level)
    if policy:
        use = Use("read")
        target = places.Places(context.cwd).target(use)
        if (
            cedar.decide(policy, person(), "run.list", use, target, has_allowance=False).verdict
            != "allow"
        ):
            message = (
                "This policy denies you too. Add `permit (principal is Person, action, resource);`."
            )
            context.emit(Event("warning", message, {"code": "carl.policy.locks_out"}))
    store.put_in_force(policy)
    if previous in (None, store.USE_DEFAULT):
        previous = store.default().sha256
    return _described(store.in_force()) | {"previous": previous}
