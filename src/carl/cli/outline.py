"""The commands that are no operations, and how all of them are laid out in help."""

from collections.abc import Collection, Iterator
from textwrap import fill

from carl.runtime import index
from carl.runtime.operation import About, Parameter

DOORS = {
    "chat": "Open the REPL: talk to the agent, or type /commands.",
    "flow": 'Run several commands in a row: "/data check a.csv /train".',
}
EPILOGS = {
    "ask": "`carl -p` is the same. -c stands for --session last.",
    "chat": "`carl` alone is the same. -c stands for --session last.",
    "flow": "A step starts at each unquoted /command. All are parsed before the first one runs.",
}
SECTIONS = {
    "Start": "chat ask init demo env",
    "Train and judge": (
        "data train observe run eval research evolve optimize infer hypothesize export push flow"
    ),
    "Put to work": "genome serve",
    "The agent": "session status queue heartbeat commit rules memory context skill file code",
}
NAMED_ONLY = {
    "Set up": "config project trust doctor update secret consent governor backends slime-schema",
    "Connect": "browser mcp agent",
    "A team": "camp entitlements wallet contract",
    "Oversee": "approval allowance identity ledger trace claim probe presence metrics",
}
OPENING = """\
Usage: carl ["a prompt"]       open the REPL; -c goes on with the last session
       carl -p "a question"    print one answer; what is piped in goes with it
       carl COMMAND [ARGS]...  run a command; each takes --help, --json and --debug

Post-train a language model, and find out whether it really got better."""
CLOSING = "New here? `carl demo` trains a small model in a couple of minutes. See also --version."


def _option(name: str, kind: object, help: str, metavar: str) -> Parameter:
    return Parameter(name, kind, None, About(help, metavar=metavar))


_PARAMETERS = {
    "chat": [
        Parameter("prompt", str | None, None, About("The first turn.", positional=True)),
        _option("session", str | None, "Go on with this session: an id, or `last`.", "ID"),
        _option("provider", str | None, "Who answers; see `carl ask --help`.", "PROVIDER"),
        _option("model", str | None, "The provider's name for the model.", "MODEL"),
        _option("max_budget_usd", str | None, "The most that the session may cost.", "DOLLARS"),
        _option("allow_minutes", float | None, "Let it train and run code this long.", "N"),
    ],
    "flow": [
        Parameter(
            "steps", str | None, None, About("Such as '/status /run list'.", positional=True)
        ),
        Parameter("list", bool, False, About("Run nothing: list the steps, or all there are.")),
        Parameter("keep_going", bool, False, About("Go on after a step fails.")),
    ],
}


def parameters(name: str) -> list[Parameter]:
    """Those that are typed as words."""
    return _PARAMETERS.get(name) or [p for p in index.load(name).parameters if not p.about.secret]


def flag(parameter: Parameter) -> str:
    return parameter.about.flag or f"--{parameter.name.replace('_', '-')}"


def summary(name: str) -> str:
    return DOORS.get(name) or index.GROUPS.get(name) or index.OPERATIONS[name].summary


def overview(offered: Collection[str]) -> str:
    return "\n\n".join([OPENING, *sections(offered), CLOSING])


def sections(offered: Collection[str], prefix: str = "") -> Iterator[str]:
    typed = (name for name in offered if name in DOORS or index.OPERATIONS[name].command)
    verbs = dict.fromkeys(name.partition(".")[0] for name in typed)
    for title, listed in SECTIONS.items():
        if found := [verb for verb in listed.split() if verb in verbs]:
            yield "\n".join([f"{title}:", *(f"  {prefix}{it:<12} {summary(it)}" for it in found)])
    placed = " ".join([*SECTIONS.values(), *NAMED_ONLY.values()]).split()
    rest = " ".join(verb for verb in verbs if verb not in placed)
    for title, listed in (NAMED_ONLY | {"More": rest}).items():
        if found := [prefix + verb for verb in listed.split() if verb in verbs]:
            yield f"{title}:\n" + fill(
                "  ".join(found), 80, initial_indent="  ", subsequent_indent="  "
            )
