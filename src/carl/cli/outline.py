"""The commands that are no operations, and how all of them are laid out in help."""

from collections.abc import Collection, Iterator
from textwrap import TextWrapper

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
EXAMPLES = {
    "demo": ["demo", "demo --copy-to my-task"],
    "train": [
        "train --model HuggingFaceTB/SmolLM2-135M-Instruct --data rows.csv",
        "train --set training.steps=20 --dry-run",
        "train --resume last",
    ],
    "infer": ['infer last "I was charged twice"', 'infer last "I was charged twice" --before'],
    "eval.run": ["eval run last --data fresh.csv"],
    "eval.compare": ["eval compare last", "eval compare a.jsonl b.jsonl"],
    "export": ["export last --format merged", "export last --format gguf --precision q8_0"],
    "data.check": ["data check rows.csv --columns prompt=message,answer=queue"],
    "completion": ["completion --install"],
}
FIRST = {
    "demo": "See it work: train a small model on a bundled task. No key.",
    "train": "Train on your data, and check on held-out rows that it helped.",
    "infer": "Ask the trained model something.",
    "eval": "Score any model, and say whether one beats another.",
    "export": "Write the result as an adapter, a merged model or GGUF.",
}
"""A newcomer's path, in its order and in words that assume nothing."""
SECTIONS = {
    "Start here": " ".join(FIRST),
    "Then": "data run observe research serve init doctor",
}
NAMED_ONLY = {
    "Training": "env optimize hypothesize evolve adapt resonant backends slime-schema",
    "Adapters": "genome push",
    "The agent": (
        "chat ask flow session status queue heartbeat commit rules memory context skill file code"
    ),
    "Its tools": "browser mcp agent handle process secret",
    "Oversight": "approval allowance identity ledger trace claim probe presence metrics",
    "A team": "camp entitlements wallet contract",
    "Setting up": "config project trust consent governor update completion",
}
OPENING = """\
Post-train a language model, and find out whether it really got better.

Usage: carl COMMAND [ARGS]...  each takes --help, --json and --debug
       carl ["a prompt"]       open the REPL; -c goes on with the last session
       carl -p "a question"    print one answer; what is piped in goes with it"""
CLOSING = "`carl --help --all` says what each one does. See also --version."
WIDTH = 80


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


def examples(name: str) -> str:
    """To follow a command's help."""
    lines = "".join(f"\n  carl {each}" for each in EXAMPLES.get(name, ()))
    return lines and f"\n\nExamples:{lines}"


def overview(offered: Collection[str], *, in_full: bool = False) -> str:
    return "\n\n".join([OPENING, *sections(offered, in_full=in_full), CLOSING])


def sections(offered: Collection[str], prefix: str = "", *, in_full: bool = False) -> Iterator[str]:
    typed = (name for name in offered if name in DOORS or index.OPERATIONS[name].command)
    verbs = dict.fromkeys(name.partition(".")[0] for name in typed)
    placed = " ".join([*SECTIONS.values(), *NAMED_ONLY.values()]).split()
    rest = " ".join(verb for verb in verbs if verb not in placed)
    rows = []
    for title, listed in (SECTIONS | NAMED_ONLY | {"More": rest}).items():
        if not (found := [verb for verb in listed.split() if verb in verbs]):
            continue
        if in_full or title in SECTIONS:
            lines = (_row(f"  {prefix}{it:<12} ", FIRST.get(it) or summary(it)) for it in found)
            yield "\n".join([f"{title}:", *lines])
        else:
            rows.append(_row(f"{title + ':':<15}", "  ".join(prefix + verb for verb in found)))
    if rows:
        yield "\n".join(rows)


def _row(label: str, words: str) -> str:
    return TextWrapper(WIDTH, label, " " * len(label), break_on_hyphens=False).fill(words)
