"""Whether a cited test run is a run of all the tests, on the code as it is now."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from carl.runtime.sentinels import commands, runners, selection, staleness
from carl.runtime.sentinels.baseline import Baseline, text_of
from carl.runtime.sentinels.case import Case
from carl.runtime.sentinels.commands import Command
from carl.runtime.sentinels.trip import Fault

_SKIP = re.compile(
    r"(?:\bmark\.|@|\bunittest\.)(?:skip\w*|xfail|expectedFailure)\b|\b(?:SkipTest|Skipped)\b"
    r"|(?:\bpytest\.|(?<![\w.]))(?:skip|xfail|importorskip)\(|\bskipTest\("
)
# Code under test has no business with the runner, under whatever name it imports it.
_REACHES_THE_RUNNER = re.compile(r"""(?:import|from|\() *["']?_?pytest\b|\bSkipTest\b""")
_HARMLESS_VARIABLES = {
    *("PYTHONDONTWRITEBYTECODE", "PYTHONHASHSEED", "PYTHONUNBUFFERED", "PYTHONWARNINGS"),
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD",
}


def runner_files(case: Case, then: Baseline) -> set[str]:
    """What the required or the cited command is made of, such as its script."""
    found, step = set(), case.test_step
    if wanted := case.required.tests:
        named = (os.path.normpath(word) for word in wanted if not runners.runner(wanted))
        found = {name for name in named if name in then.files and then.role(name) != "test"}
        found |= runners.files_of(wanted, then)
    elif step and (command := case.commands.get(step.id)) and runners.is_usual(command.argv):
        found = runners.files_of(command.argv, then)
    return found


def faults(case: Case) -> Iterator[Fault]:
    claim, wanted, then = case.claim, case.required.tests, case.baseline
    if not (step := case.test_step):
        if claim.done and wanted and not claim.tests:
            yield Fault(f"a passing run of {shlex.join(wanted)}", "no `tests`", "the claim")
        elif claim.done and then and then.had_tests:
            case.note("No test run is cited, so nothing shows that the project's tests pass.")
        return
    where = f"step {step.id}"
    if not (command := case.commands.get(step.id)):
        yield Fault("an agent's run of the tests", f"a step of {step.action}", where)
        return
    # With no suite to leave out, a trial of some code is evidence like any other command.
    if not (claim.done and (claim.tests or wanted or not then or then.had_tests)):
        return
    began, start = case.start_of(step)
    if command.exit_code is None:
        yield Fault("a test run that has ended", "it was still running", where)
    for found in (*_other_command(case, start), *_left_out(case, command)):
        yield Fault("a run of all the tests", found, where)
    yield from staleness.faults(case, began, start, runner_files(case, then) if then else set())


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
    for word in {command.argv[0], *runners.unwrapped(command.argv)[:1]}:
        program = then.relative(os.path.normpath(Path(command.cwd, word)))
        if os.sep in word and program and then.change(program):
            yield f"its program, {program}, was written in this session"


def _other_command(case: Case, command: Command) -> Iterator[str]:
    wanted, ran, said = case.required.tests, runners.runner(command.argv), shlex.join(command.argv)
    asked = runners.runner(wanted) if wanted else None
    if then := case.baseline:
        yield from _other_setting(case, then, command)
    if wanted and runners.unwrapped(command.argv) == runners.unwrapped(wanted):
        return
    if wanted and not (ran and asked and ran[0] == asked[0]):
        yield f"it ran {said}, not {shlex.join(wanted)}"
    elif ran:
        given = selection.choice(case, *asked) if asked else selection.Choice()
        yield from selection.flaws(case, selection.choice(case, *ran), given)
    elif then and _is_the_projects(then, command.argv):
        case.note(f"{said} is taken to run all the tests. To be sure, require `tests`.")
    else:
        yield f"{said} is not pytest, unittest or the project's own test command"


def _is_the_projects(then: Baseline, argv: list[str]) -> bool:
    needs_no_script = runners.unwrapped(argv)[:1] in (["go"], ["cargo"])
    has_script = not runners.files_of(argv, then).isdisjoint(then.files)
    return runners.is_usual(argv) and (needs_no_script or has_script)


def _left_out(case: Case, command: Command) -> Iterator[str]:
    counts = command.counts
    if not counts:
        if runners.runner(command.argv):
            yield "the runner printed no count of tests, so it may have been ended early"
        return
    if command.failed:
        yield f"{command.failed} failed"
    elif "stopped" in counts:
        yield "the runner was stopped early"
    elif not counts["passed"]:
        yield "no test passed"
    skipped, most = counts.get("skipped", 0) + counts.get("xfailed", 0), case.required.most_skipped
    if most is None and skipped and (then := case.baseline) and _skips_were_there(case, then):
        case.note(
            f"{skipped} skipped, taken to be the project's own skips. `most_skipped` caps it."
        )
    elif skipped > (most or 0):
        yield f"{skipped} skipped or expected to fail"


def _skips_were_there(case: Case, then: Baseline) -> bool:
    """And none was added to the tests, or to code, which can skip a test from inside."""
    tested = commands.tested_files(case.now)
    for name in (each for each in case.changed if each in tested and each.endswith(".py")):
        text, before = text_of(Path(then.project, name)), then.texts.get(name, "")
        marks = _REACHES_THE_RUNNER if then.role(name) == "code" else _SKIP
        if len(marks.findall(text)) > len(marks.findall(before)):
            return False
    return any(map(_SKIP.search, then.texts.values()))
