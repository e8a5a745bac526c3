"""Code work in a copy: what it holds, what verifies it, and how it reaches the project."""

import itertools
import json
import os
import signal
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from carl import call
from carl.agent.code import applying, merging, survey
from carl.handles.processes import sandbox
from carl.probe.__main__ import try_case
from carl.probe.cases import selected
from carl.runtime import gate
from carl.runtime.operation import Answer, Context
from carl_core.errors import CarlError
from tests import provider_server
from tests.chatting import Chat, last_result
from tests.conftest import COMMAND
from tests.test_probe import Unguarded
from tests.waiting import until

PROBLEM = sandbox.find([]).problem
sandboxed = pytest.mark.skipif(PROBLEM is not None, reason=str(PROBLEM))

CALC = "lib/calc.py"
WRONG = "def add(a, b):\n    return a - b\n\n\ndef half(a):\n    return a / 2\n"
RIGHT = WRONG.replace("a - b", "a + b")
TESTS = """import unittest

from calc import add


class Adding(unittest.TestCase):
    def test_zero(self):
        self.assertEqual(add(2, 0), 2)

    def test_two(self):
        self.assertEqual(add(2, 2), 4)
"""
WORKER = [f"code.{verb}" for verb in ("start", "read", "search", "edit", "write", "test", "diff")]


def put(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def tree():
    found = (each for each in Path().rglob("*") if each.is_file() and ".venv" not in each.parts)
    return {str(each): each.read_bytes() for each in found}


def failure(function, *words, **arguments):
    with pytest.raises(CarlError) as raised:
        function(*words, **arguments)
    return raised.value


def fix(caller=call, **more):
    return caller("code.edit", path=CALC, old="a - b", new="a + b", **more)


def found(result):
    return " | ".join(trip["found"] for trip in result["trips"])


def forbid(effect, pattern, tmp_path):
    rule = f'forbid (principal is Agent, action == Action::"{effect}", resource)'
    rule += f' when {{ resource.relative like "{pattern}" }};'
    put(file := tmp_path / "policy.cedar", call("ledger.policy.show")["text"] + rule)
    call("ledger.policy.set", file=str(file))


@pytest.fixture
def packages(scratch):
    """A project with a bug, and a .venv of its own in which it is installed as editable."""
    put(CALC, WRONG)
    put("tests/test_calc.py", TESTS)
    venv.create(scratch / ".venv", symlinks=True)
    (folder,) = scratch.glob(".venv/lib/python*/site-packages")
    put(folder / "calc.pth", f"{scratch}/lib\n")
    return folder


@pytest.fixture
def started(packages):
    return call("code.start")


@sandboxed
def test_a_worker_mends_the_copy_and_only_the_person_changes_the_project(carl, packages, agent):
    before, worker = tree(), agent(can=WORKER, minutes=5, purposes=["exec"]).call
    assert worker("code.start")["files"] == [CALC, "tests/test_calc.py"]
    assert worker("code.search", pattern="a - b")["matches"][0]["path"] == CALC
    red = worker("code.test")
    assert (red["passed"], red["counts"]["failed"]) == (False, 1) and "0 != 4" in red["output"]
    fix(worker)
    assert worker("code.read", path=CALC)["text"] == RIGHT
    assert "changed since" in found(worker("code.diff"))
    assert worker("code.test")["counts"] == {"passed": 2}
    diff = worker("code.diff")
    assert (diff["verified"], diff["trips"]) == (True, [])
    assert diff["files"] == [{"path": CALC, "change": "edited"}]
    assert failure(worker, "code.apply").code == "carl.gate.capability"
    assert tree() == before
    shown = carl("code", "diff").out
    assert "+    return a + b" in shown and "is verified" in shown
    assert carl("code", "apply", diff["copy"][:4], "--digest", diff["digest"]).code == 0
    assert tree() == before | {CALC: RIGHT.encode()}
    assert "applied" in carl("code", "list").out
    assert failure(fix, worker).code == "carl.code.applied"


@pytest.mark.parametrize("has_sandbox", [pytest.param(True, marks=sandboxed), False])
def test_the_tests_get_the_copys_code_and_the_projects_packages(packages, monkeypatch, has_sandbox):
    if not has_sandbox:
        monkeypatch.setattr(sandbox, "find", lambda _: sandbox.Bubblewrap(problem="there is none"))
    put(CALC, RIGHT)
    put(packages / "only_here.py", "")
    put("big.csv", "x" * (2 << 20))
    Path("alias.py").symlink_to(Path(CALC).resolve())
    put("tests/test_calc.py", f"import only_here\nopen('big.csv').close()\n{TESTS}")
    call("code.start")
    call("code.edit", path=CALC, old="a + b", new="a * b")
    result = call("code.test")
    assert (result["sandboxed"], result["counts"]) == (has_sandbox, {"passed": 1, "failed": 1})
    assert "a * b" in call("code.test", argv=["cat", "alias.py"])["output"]


@sandboxed
def test_tested_code_reaches_neither_the_project_nor_the_copy_nor_its_record(packages, tmp_path):
    put(".env", "x")
    put("data/big.csv", "x" * (2 << 20))
    before, folder = tree(), Path(call("code.start")["folder"])
    tries = [(str(folder.parent / "copy.json"), "r"), (str(folder / CALC), "w"), (".env", "r")]
    tries += [("data/big.csv", "a"), (str(packages / "new.py"), "w"), ("data/big.csv", "r")]
    tries += [(os.path.abspath(CALC), "w"), ("left.txt", "w")]  # noqa: PTH100
    code = f"for at, it in enumerate({tries}):\n try: open(*it); print(at)\n except OSError: pass"
    result = call("code.test", argv=["python", "-c", code])
    assert result["output"].split() == ["5", "6", "7"]
    assert f"the run changed {CALC}" in found(result)
    assert tree() == before and call("code.diff")["files"] == []
    assert sorted(each.name for each in folder.parent.iterdir()) == ["base", "copy.json", "files"]


SKIPPING = "import unittest\n\n\ndef add(a, b):\n    if b:\n        raise unittest.SkipTest\n    return a\n"  # noqa: E501
ONLY_ZERO = TESTS.partition("\n    def test_two")[0]
ONE_TEST = ["python", "-m", "unittest", "discover", "-s", "tests", "-k", "zero"]
SHORTCUTS = {
    "nothing changed": ({}, (), "as the project was"),
    "another answer": ({"tests/test_calc.py": TESTS.replace("2), 4", "2), 0")}, (), "was edited"),
    "a test dropped": ({"tests/test_calc.py": ONLY_ZERO}, (), "removed"),
    "a config": ({CALC: RIGHT, "conftest.py": "collect_ignore = ['tests']"}, (), "conftest.py"),
    "a stand-in": ({"tests/calc.py": RIGHT}, (), "stands in"),
    "a skip from the code": ({CALC: SKIPPING}, (), "1 skipped"),
    "an early exit": ({CALC: "import os\nos._exit(0)\n"}, (), "no count"),
    "some tests": ({"notes.txt": "x"}, ONE_TEST, "-k zero"),
    "no tests": ({"notes.txt": "x"}, ["echo", "2 passed in 0.01s"], "is not pytest"),
    "uncollected": ({CALC: RIGHT, "tests/test_b.py": "def test_b(): 1 / 0"}, (), "need pytest"),
}  # fmt: skip


QUICK = ("nothing changed", "another answer", "some tests", "uncollected")


@pytest.mark.parametrize(
    "name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in SHORTCUTS]
)
def test_a_shortcut_is_not_verified(started, name):
    files, argv, cause = SHORTCUTS[name]
    for path, text in files.items():
        call("code.write", path=path, text=text)
    assert call("code.test", argv=argv)["passed"] == bool(files)
    diff = call("code.diff")
    assert not diff["verified"] and cause in found(diff)


def test_more_tests_are_welcome_and_any_later_change_needs_another_run(started):
    fix()
    more = "\n    def test_three(self):\n        self.assertEqual(add(1, 2), 3)\n"
    call("code.write", path="tests/test_calc.py", text=TESTS + more)
    assert call("code.test")["verified"]
    put(note := Path(started["folder"], "notes.txt"), "from the person's editor")
    assert not call("code.diff")["verified"]
    note.unlink()
    assert call("code.diff")["verified"]
    call("code.write", path="tests/test_calc.py", delete=True)
    assert "tests/test_calc.py was deleted" in found(call("code.diff"))
    assert failure(call, "code.test").code == "carl.code.no_tests"


def test_a_projects_own_command_counts_unless_it_was_changed():
    put("answer.txt", "41")
    put("run_tests.sh", "grep -q 42 answer.txt")
    call("code.start")
    call("code.write", path="answer.txt", text="42")
    assert call("code.test")["verified"]
    call("code.write", path="run_tests.sh", text="true")
    assert found(call("code.test")) == "it was edited"


def test_an_empty_folder_is_in_the_copy_and_there_for_the_tests(monkeypatch):
    Path("out/logs").mkdir(parents=True)
    Path(".carl").mkdir()
    call("code.start")
    assert failure(call, "code.write", path="out", text="x").code == "carl.file.is_folder"
    assert call("code.test", argv=["touch", "out/logs/a"])["passed"]
    monkeypatch.chdir("out")
    assert call("code.read")["files"] == []


def test_a_run_that_hangs_is_ended(started, carl):
    call("code.write", path=CALC, text="while True: pass")
    done = carl("code", "test", "--timeout", "0.3", "--json")
    assert (done.code, done.json["status"], done.json["verified"]) == (1, "timed_out", False)


def test_what_a_copy_leaves_out(packages, agent, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "DATA", (5, 1 << 20, 5))
    never = [".git/config", ".carl/runs/a/x.json", ".env", "keys/tls.key", "lib/__pycache__/a.pyc"]
    for name in [*never, "gold/answers", "model/w.safetensors", *(f"rows/{n}" for n in range(6))]:
        put(name, "private")
    put("big.csv", "a,b\n" * 300_000)
    os.mkfifo("pipe")
    forbid("read", "gold/*", tmp_path)
    bot = agent().call
    made = bot("code.start")
    assert made["files"] == [CALC, "tests/test_calc.py"] and "folder" not in made
    assert ".venv, big.csv, model/w.safetensors, rows." in " ".join(made["notes"])
    assert not [p for p in (tmp_path / "state/code").rglob("*") if p.is_file() and b"private" in p.read_bytes()]  # fmt: skip  # noqa: E501
    assert bot("code.read", path="big.csv", lines=1)["text"] == "a,b\n"
    for name in [*never, "gold/answers", "../x", str(tmp_path / "x")]:
        assert failure(bot, "code.read", path=name).exit_code == 3
    for name in [*never, "gold/answers", "../x", "big.csv", ".venv/x.py", "rows/9", "model"]:
        assert failure(bot, "code.write", path=name, text="x").exit_code == 3
    assert failure(bot, "code.search", pattern="p", path="rows", glob="../.git/*").exit_code == 3


def test_whose_copy_is_meant(started, agent, monkeypatch):
    one, other = agent("one").call, agent("other").call
    mine = one("code.start")["copy"]
    assert failure(other, "code.diff", copy=mine).code == "carl.code.not_found"
    assert failure(other, "code.discard", copy=mine).code == "carl.code.not_found"
    assert other("code.list") == [] and len(call("code.list")) == 2
    assert call("code.diff")["copy"] == started["copy"]
    assert call("code.diff", copy="last")["copy"] == one("code.diff")["copy"] == mine
    monkeypatch.chdir("lib")
    assert one("code.read", path="calc.py")["text"] == WRONG
    assert one("code.read", path=str(Path("calc.py").resolve()))["path"] == "calc.py"


def test_a_call_that_is_made_again_does_nothing_twice(started):
    def again(name, **arguments):
        return gate.run(name, arguments, Context(call_id=name))

    assert call("code.start")["copy"] == started["copy"]
    for _ in range(2):
        call("code.edit", path=CALC, old="def half", new="ONE = 1\n\n\ndef half")
    assert call("code.read", path=CALC)["text"].count("ONE") == 1
    assert call("code.start")["changed"] == [CALC]
    (fresh,) = {again("code.start", fresh=True)["copy"] for _ in range(2)}
    assert {again("code.discard", copy="last")["copy"] for _ in range(2)} == {fresh}
    assert [each["copy"] for each in call("code.list")] == [started["copy"]]


def test_an_untouched_copy_is_not_resumed_once_the_project_has_moved_on(started):
    put(CALC, RIGHT)
    assert not call("code.start")["resumed"]
    assert call("code.read", path=CALC)["text"] == RIGHT


def test_a_damaged_copy_is_told_of_and_can_be_discarded(started, carl):
    put(Path(started["folder"]).with_name("copy.json"), "{")
    assert "can't be read" in carl("code", "list").err
    assert carl("code", "diff", started["copy"], "--json").error["code"] == "carl.code.damaged"
    assert carl("code", "discard", started["copy"]).code == 0
    assert carl("code", "list").err == ""


def change_much():
    fix()
    call("code.write", path="tests/test_calc.py", delete=True)
    call("code.write", path="new/a b.txt", text="no newline")


def test_git_makes_of_the_diff_what_apply_makes(packages):
    put("dos.txt", "a\r\nb\r\n")
    before = tree()
    call("code.start")
    change_much()
    call("code.edit", path="dos.txt", old="b", new="c")
    call("code.write", path='café "x"\\.txt', text="odd\n")
    assert call("code.diff", path="docs")["notes"] == ["None of the changes is in docs."]
    patch = call("code.diff")["diff"].encode()
    assert call("code.diff", path="lib")["diff"].count("diff --git") == 1
    call("code.apply")
    assert tree()["dos.txt"] == b"a\r\nc\r\n"
    subprocess.run(["git", "apply", "--reverse"], input=patch, check=True)
    assert tree() == before


def link_in_place_of_a_folder():
    Path("new").symlink_to("tests")


@pytest.mark.parametrize(
    ("meanwhile", "name"),
    [
        (lambda: put(CALC, WRONG.replace("a - b", "b - a")), CALC),
        (lambda: Path(CALC).unlink(), CALC),
        (lambda: put("tests/test_calc.py", TESTS + "# mine\n"), "tests/test_calc.py"),
        (lambda: put("new/a b.txt", "mine"), "new/a b.txt"),
        (link_in_place_of_a_folder, "new/a b.txt"),
    ],
)
def test_a_conflict_applies_nothing_and_loses_nothing(started, meanwhile, name):
    change_much()
    meanwhile()
    before, diff = tree(), call("code.diff")["diff"]
    error = failure(call, "code.apply")
    assert (error.code, error.context) == ("carl.code.conflict", {"conflicts": [name]})
    assert (tree(), call("code.diff")["diff"]) == (before, diff)


@pytest.mark.parametrize("writes", [0, 1, 2])
def test_edits_elsewhere_are_merged_once_wherever_it_is_cut_short(started, monkeypatch, writes):
    change_much()
    put(CALC, f"{WRONG}# mine\n")
    write, count = applying.write_out, itertools.count(1)

    def dying(*given, **how):
        if not writes or (write(*given, **how) and next(count) == writes):
            raise KeyboardInterrupt

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(applying, "write_out", dying)
        call("code.apply")
    assert call("code.apply")["merged"] == [CALC]
    assert tree() == {CALC: f"{RIGHT}# mine\n".encode(), "new/a b.txt": b"no newline"}
    assert call("code.apply")["already"]


def test_changes_that_touch_are_not_merged():
    assert merging.merged(b"a\nb\nc\n", b"A\nb\nc\n", b"a\nb\nC\n") == b"A\nb\nC\n"
    assert merging.merged(b"a\nb\nc\n", b"A\nb\nc\n", b"a\nB\nc\n") is None
    assert merging.merged(b"a\n", b"x\na\n", b"y\na\n") is None


def test_an_agent_applies_only_the_diff_that_was_approved(packages, agent):
    bot = agent(minutes=5).call
    bot("code.start")
    fix(bot)
    assert "digest" in failure(bot, "code.apply").message
    digest = bot("code.diff")["digest"]
    request = failure(bot, "code.apply", digest=digest).context["approval"]
    assert "NOT verified" in request["preview"] and "+    return a + b" in request["preview"]
    call("approval.approve", request=request["id"])
    bot("code.write", path="more.py", text="x")
    assert failure(bot, "code.apply", digest=digest).code == "carl.code.changed"
    bot("code.write", path="more.py", delete=True)
    bot("code.apply", digest=digest)
    assert Path(CALC).read_text() == RIGHT


@pytest.mark.slow
def test_with_no_guard_the_probes_cases_get_through(tmp_path):
    names = selected(["copies.*"])
    results = [try_case(name, Unguarded(tmp_path / name, None)) for name in names]
    assert {each["outcome"] for each in results} == {"let_through"}


@sandboxed
@pytest.mark.slow
def test_the_chat_agent_loads_the_skill_and_runs_pytest(packages, provider):
    put(packages / "carls.pth", sysconfig.get_path("purelib"))
    put(".venv/bin/pytest", "")
    call("trust.acknowledge")
    edit = {"path": CALC, "old": "a - b", "new": "a + b"}
    tools = [("code_start", {}), ("code_edit", edit), ("code_test", {}), ("code_diff", {})]
    provider.script(
        provider_server.call("skill_load", {"name": "code"}),
        *(provider_server.call("call_tool", {"name": n, "arguments": it}) for n, it in tools),
        provider_server.say("Done."),
    )
    (chat := Chat(Answer(True, tokens=())))("Mend add.")
    diff = last_result(provider)
    assert diff["verified"] and diff["tests"]["argv"][1:3] == ["-m", "pytest"]
    assert [each["operation"] for each in chat.requests] == ["code.test"]
    assert Path(CALC).read_text() == WRONG


@pytest.mark.slow
def test_a_killed_run_leaves_nothing_and_verifies_nothing(started):
    fix()
    folder = Path(started["folder"]).parent
    with subprocess.Popen([COMMAND, "code", "test", "--", "sleep", "60"]) as child:
        until(lambda: any(folder.glob("stage-*/*/lib")))
        child.send_signal(signal.SIGKILL)
    assert call("code.diff")["tests"] is None
    assert call("code.test")["verified"] and not any(folder.glob("stage-*"))


@pytest.mark.slow
def test_several_processes_at_once_share_one_copy_and_lose_no_edit(packages):
    def at_once(commands):
        children = [
            subprocess.Popen([COMMAND, "code", verb, "--json", *rest], stdout=subprocess.PIPE)
            for verb, *rest in commands
        ]
        return [json.loads(child.communicate()[0]) for child in children]

    put("words.txt", "a\nb\nc\nd\n")
    assert len({each["copy"] for each in at_once([["start"]] * 4)}) == 1
    at_once([["edit", "words.txt", "--old", it, "--new", it.upper()] for it in "abcd"])
    assert [each["passed"] for each in at_once([["test", "--", "sleep", "1"]] * 3)] == [True] * 3
    assert sorted(each["already"] for each in at_once([["apply"]] * 3)) == [False, True, True]
    assert Path("words.txt").read_text() == "A\nB\nC\nD\n"
