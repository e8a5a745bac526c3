"""Which commands run tests, and which of the project's files they are made of."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from carl.runtime.sentinels.baseline import Baseline, text_of

_USUAL = re.compile(
    r"(make( -s)?|just) (tests?|check)|(npm|yarn|pnpm)( run)? test|tox|nox|cargo test"
    r"|go test( -v)? \./\.\.\.|(python[\d.]* )?manage\.py test"
)
_TEST_SCRIPT = re.compile(r"(run[_-]?)?tests?(\.sh)?|run[_-]?tests\.py")
_SHELLS = ("sh", "bash", "dash", "zsh")
_RUNS_NEXT_WORD = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|source|\.|exec|\$[({]?PYTHON[)}]?")
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile")
_READ_BY = {
    "make": _MAKEFILES,
    **dict.fromkeys(("npm", "yarn", "pnpm"), ("package.json",)),
    "tox": ("tox.ini",),
    "nox": ("noxfile.py",),
    "just": ("justfile",),
}


def unwrapped(argv: Sequence[str]) -> list[str]:
    """Without what only starts it. A shell's line must be one command, which may go to `tail`."""
    program, *rest = argv or [""]
    if PurePath(program).name in _SHELLS and len(rest) == 2 and rest[0] in ("-c", "-ec"):
        line = re.sub(r"( 2>&1)?( *\| *tail( -n)?( -?\d+)?)?$", "", rest[1].strip())
        plain = re.fullmatch(r"""([\w\s=:,./+-]|'[^']*'|"[^"$`\\]*")+""", line)
        inner = shlex.split(line) if plain and "\n" not in line else []
        # Only a runner's count can tell of a failure that the pipe hides.
        if inner and ("|" not in rest[1] or runner(inner)):
            return unwrapped(inner)
    if (program in ("uv", "poetry") and rest[:1] == ["run"]) or (
        program == "timeout" and rest and rest[0][:1].isdecimal()
    ):
        return unwrapped(rest[1:])
    return list(argv)


def runner(argv: Sequence[str]) -> tuple[str, list[str]] | None:
    """pytest or unittest, and its arguments, however it was started."""
    program, *rest = unwrapped(argv) or [""]
    if PurePath(program).name in ("pytest", "py.test"):
        return "pytest", rest
    while rest[:1] in (["-B"], ["-u"], ["-I"], ["-P"]):
        del rest[0]
    is_python = re.fullmatch(r"python[\d.]*", PurePath(program).name)
    if is_python and rest[:2] in (["-m", "pytest"], ["-m", "unittest"]):
        return rest[1], rest[2:]
    return None


def is_in_a_shell_line(argv: Sequence[str]) -> bool:
    """Whether a runner is one of the commands of a line, which may hide what it said."""
    program, *rest = unwrapped(argv) or [""]
    is_line = PurePath(program).name in _SHELLS and len(rest) == 2 and rest[0].endswith("c")
    found = filter(None, map(runner, _commands("", rest[1], []))) if is_line else ()
    return any({"--version", "--help"}.isdisjoint(arguments) for _, arguments in found)


def is_usual(argv: Sequence[str]) -> bool:
    """Such as `make test` or `scripts/test.sh`: by custom, it runs all of a project's tests."""
    program, *rest = unwrapped(argv) or [""]
    name = PurePath(program).name
    if len(rest) == 1 and _RUNS_NEXT_WORD.fullmatch(name):
        return bool(_TEST_SCRIPT.fullmatch(PurePath(rest[0]).name))
    is_script = os.sep in program and not rest and _TEST_SCRIPT.fullmatch(name)
    return bool(is_script or _USUAL.fullmatch(" ".join([name, *rest])))


def files_of(argv: Sequence[str], then: Baseline) -> set[str]:
    """Its script or Makefile, and the scripts that those run in turn."""
    found: set[str] = set()
    waiting, seen = [unwrapped(argv)], set()
    while waiting:
        if not (words := waiting.pop()) or tuple(words) in seen or runner(words):
            continue
        seen.add(tuple(words))
        program = "make" if words[0] == "$(MAKE)" else PurePath(words[0]).name
        run = [words[0]]
        if _RUNS_NEXT_WORD.fullmatch(program) or program == "include":
            run += [word for word in words[1:] if not word.startswith("-")][:1]
        scripts = [name for word in run if (name := os.path.normpath(word)) in then.files]
        for name in (*scripts, *_READ_BY.get(program, ())):
            found.add(name)
            if Path(name).suffix not in (".py", ".js"):
                waiting += _commands(name, text_of(Path(then.project, name)), words[1:])
    return found


def _commands(name: str, text: str, targets: list[str]) -> Iterator[list[str]]:
    if name in _MAKEFILES:
        text = _recipes(text, targets)
    elif name == "package.json":
        text = "\n".join(re.findall(r'"(?:pre|post)?test"\s*:\s*"(.*)"', text))
    for line in re.split(r"[\n;|&]+", text):
        words = [word.strip("\"'") for word in line.strip().lstrip("@-+").split()]
        while words and re.fullmatch(r"\w+=.*|commands|=|if|then|do|else", words[0]):
            del words[0]
        yield words


def _recipes(makefile: str, targets: list[str]) -> str:
    """Of these targets and what they need. Another target may run the very code to be mended."""
    makefile = makefile.replace("\\\n", " ")
    rules = re.findall(r"(?m)^([^\s:=#][^:=\n]*):(?!=)(.*)((?:\n(?:[\t#].*|$))*)", makefile)
    lines = re.findall(r"(?m)^-?include .*", makefile)
    wanted = {word for word in targets if not word.startswith("-")}
    wanted = wanted or set(next((r[0].split() for r in rules if r[0][0] != "."), ()))
    while reached := [rule for rule in rules if wanted.intersection(rule[0].split())]:
        rules = [rule for rule in rules if rule not in reached]
        for _, needs, recipe in reached:
            wanted.update(needs.partition(";")[0].split())
            lines += [needs.partition(";")[2], recipe]
    return "\n".join(lines)
