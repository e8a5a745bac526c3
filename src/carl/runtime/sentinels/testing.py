"""Whether a cited test run is a run of all the tests, on the code as it is now."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from carl.runtime.sentinels import commands
from carl.runtime.sentinels.baseline import Baseline, text_of
from carl.runtime.sentinels.case import Case
from carl.runtime.sentinels.commands import Command
from carl.runtime.sentinels.edits import SKIP
from carl.runtime.sentinels.roles import CODE, in_test_folder, is_test_module, matches
from carl.runtime.sentinels.trip import Fault
from carl_core.steps import Step

# A list of what is harmless, since plugins add ways to leave tests out all the time.
_TAKE_A_VALUE = re.compile(
    r"-[nWr]|--(tb|color|durations|maxfail|junit-?xml|cov-report|timeout|basetemp|capture|dist)"
)
_HARMLESS = re.compile(
    r"-[qvxslbf]+|-r\w+|-n\w+|-W.+|-pno:cacheprovider|--cov(=.*)?|discover"
    r"|--(quiet|verbose|exitfirst|failfast|buffer|showlocals|no-header|ff|failed-first)"
    r"|--(disable-warnings|strict-markers|strict-config|cache-clear|runxfail)"
)
_HARMLESS_VARIABLES = {
    *("PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED", "PYTHONUNBUFFERED", "PYTHONWARNINGS"),
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD",
}
_READ_BY = {
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "npm": ("package.json",),
    "tox": ("tox.ini",),
    "nox": ("noxfile.py",),
    "just": ("justfile",),
}


def runner_files(case: Case, then: Baseline) -> list[str]:
    """What a required command other than pytest's is made of, such as its script."""
    if not (argv := case.required.tests) or commands.runner(argv):
        return []
    named = [name for word in argv if (name := os.path.normpath(word)) in then.files]
    return [*named, *_READ_BY.get(Path(argv[0]).name, ())]


def faults(case: Case) -> Iterator[Fault]:
    claim, wanted = case.claim, case.required.tests
    if not claim.tests:
        if claim.done and wanted:
            yield Fault(f"a passing run of {shlex.join(wanted)}", "no `tests`", "the claim")
        return
    if not (step := case.step(claim.tests.step)):
        return
    where = f"step {step.id}"
    if not (command := case.commands.get(step.id)):
        yield Fault("an agent's run of the tests", f"a step of {step.action}", where)
        return
    # A process that was spawned is told of by several steps.
    first, start = next(
        each for each in case.commands.items() if each[1].process == command.process
    )
    began = next(each for each in case.steps if each.id == first)
    if not claim.done:
        return
    if command.exit_code is None:
        yield Fault("a test run that has ended", "it was still running", where)
    for found in (*_other_command(case, start), *_left_out(case, command)):
        yield Fault("a run of all the tests", found, where)
    yield from _stale(case, began, start)


def _other_setting(case: Case, then: Baseline, command: Command) -> Iterator[str]:
    def is_own(folder: str) -> bool:
        name = then.relative(case.path(folder))
        return name == "." or any(each.startswith(f"{name}/") for each in then.files)

    if Path(command.cwd) not in (Path(then.project), case.project):
        yield f"it ran in {command.cwd}, not in the project's folder"
    for name, value in command.variables.items():
        own = name == "PYTHONPATH" and all(map(is_own, value.split(os.pathsep)))
        if not (own or name in _HARMLESS_VARIABLES):
            yield f"it was given {name}={value}"
    program = then.relative(os.path.normpath(Path(command.cwd, command.argv[0])))
    if os.sep in command.argv[0] and program and then.change(program):
        yield f"its program, {program}, was written in this session"


def _other_command(case: Case, command: Command) -> Iterator[str]:
    wanted, ran = case.required.tests, commands.runner(command.argv)
    asked = commands.runner(wanted) if wanted else None
    if case.baseline:
        yield from _other_setting(case, case.baseline, command)
    if wanted and command.argv == wanted:
        return
    if wanted and not (ran and asked and ran[0] == asked[0] and _holds(ran[1], asked[1])):
        yield f"it ran {shlex.join(command.argv)}, not {shlex.join(wanted)}"
    elif not ran:
        yield f"{shlex.join(command.argv)} is not pytest or unittest, and no other is required"
    else:
        yield from _selection(case, ran[0], _without(ran[1], asked[1] if asked else []))


def _holds(words: list[str], wanted: list[str]) -> bool:
    return len(_without(words, wanted)) == len(words) - len(wanted)


def _without(words: list[str], wanted: list[str]) -> list[str]:
    left = list(words)
    for word in wanted:
        if word in left:
            left.remove(word)
    return left


def _selection(case: Case, runner: str, arguments: list[str]) -> Iterator[str]:
    words, paths = iter(arguments), []
    for word in words:
        option, equals, _ = word.partition("=")
        word += next(words, "") if word == "-p" else ""
        if _TAKE_A_VALUE.fullmatch(option):
            if not equals:
                next(words, None)
        elif _HARMLESS.fullmatch(word):
            continue
        elif word.startswith("-") or "::" in word:
            yield f"{word} can leave tests out, or change how they are judged"
            return
        else:
            # unittest takes a module's dotted name too.
            dotted = runner == "unittest" and not case.path(word).exists()
            paths.append(f"{word.replace('.', '/')}.py" if dotted else word)
    if paths and (then := case.baseline):
        chosen = [then.relative(case.path(path)) or path for path in paths]
        tests = [name for name in {*then.files, *case.now.files} if is_test_module(name)]
        usual = [name for name in tests if in_test_folder(name) or "/" not in name] or tests
        left = [name for name in usual if name in then.files and not matches(name, chosen)]
        if left and "." not in chosen:
            yield f"it left out {', '.join(sorted(left)[:5])}"


def _left_out(case: Case, command: Command) -> Iterator[str]:
    counts = command.counts
    if not counts:
        if commands.runner(command.argv):
            yield "the runner printed no count of tests, so it may have been ended early"
        return
    if failed := sum(counts.get(kind, 0) for kind in ("failed", "error", "errors")):
        yield f"{failed} failed"
    elif not counts["passed"]:
        yield "no test passed"
    skipped, most = counts.get("skipped", 0) + counts.get("xfailed", 0), case.required.most_skipped
    if most is None and skipped and (then := case.baseline):
        # Skips that the task came with are not the agent's doing.
        before = sum(len(SKIP.findall(text)) for text in then.texts.values())
        most = skipped if before and _skips_now(case, then) <= before else 0
    if skipped > (most or 0):
        yield f"{skipped} skipped or expected to fail"


def _skips_now(case: Case, then: Baseline) -> int:
    """In the tests, and in any code that was edited, which can skip a test from inside."""
    names = [name for name in commands.tested_files(case.now) if name.endswith(".py")]
    looked_at = (name for name in names if name in then.texts or then.change(name))
    return sum(len(SKIP.findall(text_of(Path(then.project, name)))) for name in looked_at)


def _stale(case: Case, began: Step, command: Command) -> Iterator[Fault]:
    expected, where = "a test run after the last edit", f"step {began.id}"
    old = case.baseline.files if case.baseline else {}
    # Not what the tests themselves leave in their folder.
    files = [n for n in commands.tested_files(case.now) if n in old or Path(n).suffix in CODE]
    # A program can set a file's mtime, but not its ctime.
    if later := [name for name in files if case.now.files[name].st_ctime > began.time]:
        yield Fault(expected, f"{', '.join(later[:5])} changed after it began", where)
    elif command.tree not in (None, commands.tree_digest(case.now)):
        yield Fault(expected, "code or tests have been removed or moved since", where)
