"""Whether a runner's arguments leave tests out, or change how they are judged."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from carl.runtime.sentinels.baseline import Baseline
from carl.runtime.sentinels.case import Case
from carl.runtime.sentinels.roles import is_test_module, matches

# Lists of what is harmless, since plugins add ways to leave tests out all the time.
_TAKE_A_VALUE = re.compile(
    r"-[nWrpkmo]|--(tb|color|durations|maxfail|junit-?xml|cov-report|timeout|basetemp|capture|dist)"
)
_SAME_VERDICT = re.compile(
    r"-[qvxslbf]+|-r\w+|-n\w+|-pno:(cacheprovider|randomly|sugar)|discover"
    r"|--(quiet|verbose|exitfirst|failfast|buffer|showlocals|no-header|ff|failed-first)"
    r"|--(disable-warnings|cache-clear)"
    r"|--(tb|color|durations|maxfail|junit-?xml|cov-report|basetemp|capture|dist)=.*"
)
_STRICTER = re.compile(r"-Werror.*|--cov(=.*)?|--timeout=.*|--strict-\w+|--runxfail")
_HIDES_WARNINGS = re.compile(r"-W.+|-pno:warnings")


@dataclass
class Choice:
    options: set[str] = field(default_factory=set)
    """Those that can bear on the verdict, each with its value."""
    paths: set[str] = field(default_factory=set)


def choice(case: Case, runner: str, arguments: list[str]) -> Choice:
    found, words = Choice(), iter(arguments)
    for word in words:
        if _TAKE_A_VALUE.fullmatch(word):
            word += "=" * word.startswith("--") + next(words, "")
        if _SAME_VERDICT.fullmatch(word):
            continue
        if word.startswith("-") or "::" in word:
            found.options.add(word)
            continue
        # unittest takes a module's dotted name too.
        dotted = runner == "unittest" and not case.path(word).exists()
        path = case.path(f"{word.replace('.', '/')}.py" if dotted else word)
        found.paths.add((case.baseline and case.baseline.relative(path)) or str(path))
    return found


def flaws(case: Case, ran: Choice, asked: Choice) -> Iterator[str]:
    then = case.baseline
    settings = "\n".join(then.pytest_settings()) if then else ""
    warnings_fail = re.search(r"""(-W ?|["'\s=])error\b""", f"{settings} {asked.options}")
    for word in sorted(ran.options - asked.options):
        if not (
            _STRICTER.fullmatch(word) or (_HIDES_WARNINGS.fullmatch(word) and not warnings_fail)
        ):
            shown = re.sub(r"^(-[kmop])(?=.)", r"\1 ", word)
            yield f"{shown} can leave tests out, or change how they are judged"
            return
    if missing := sorted(asked.options - ran.options):
        yield f"it wasn't given {' '.join(missing)}"
    if ran.paths == asked.paths or not then:
        return
    wanted = _modules(then, asked.paths)
    if left := sorted((wanted - _modules(then, ran.paths)) or _others(ran, asked, wanted)):
        yield f"it left out {', '.join(left[:5])}"


def _others(ran: Choice, asked: Choice, modules: set[str]) -> set[str]:
    """Required paths that a runner wouldn't find by itself."""
    unusual = (path for path in asked.paths if not any(matches(m, [path]) for m in modules))
    return {path for path in unusual if path != "." and not matches(path, [*ran.paths])}


def _modules(then: Baseline, paths: set[str]) -> set[str]:
    """The task's test files that a runner collects when it is given these."""
    roots = [str(PurePosixPath(each)) for each in paths or then.pytest_list("testpaths") or ["."]]
    return {
        name
        for name in then.files
        if (is_test_module(name) or name in then.modules)
        and re.search("(?i)test", then.texts.get(name, "test"))
        and ("." in roots or matches(name, roots))
    }
