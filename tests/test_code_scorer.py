"""The `code` scorer, with real processes."""

import json

import pytest

from carl.data.rows import Row
from carl.evals.coding.tasks import Task, untold_name
from carl.evals.scorers import UnusableGold
from carl.handles.data import opening
from carl.handles.processes import sandbox
from carl.runtime import gate
from carl.runtime.operation import Context
from carl_core.errors import CarlError
from tests import tiny

slow = pytest.mark.slow
ADD = "def add(a, b):\n    return a + b\n"
WRONG = ADD.replace("+", "-")
TESTS = "assert add(2, 3) == 5"
ANYTHING = "class A:\n    def __eq__(self, other):\n        return True\n"


@pytest.fixture
def scored(carl, scratch):
    def score(*rows):
        tiny.write_rows(scratch / "said.jsonl", [{"tests": TESTS} | row for row in rows])
        return carl("eval", "score", "said.jsonl", "--scorer", "code", "--json")

    return score


def test_right_wrong_unparsed_and_untestable_are_told_apart(scored):
    chatty = f"Here:\n```python\n{ADD}```\nUse it so:\n```python\nprint(add(1, x))\n```"
    said = (chatty, WRONG, "I can't do that.", "import os\nprint('passed')\nos._exit(0)")
    idle = ("", "add(1, 2)", "def check(f):\n    assert f(1, 2) == 3", "assert (")
    done = scored(
        *({"completion": each} for each in said),
        *({"completion": ADD, "tests": each} for each in idle),
    ).json
    assert done["scores"] == [1, 0, 0, 0, None, None, None, None]
    assert (done["unparsed"], done["errors"]) == (1, 4)
    assert "tests that check nothing" in done["failures"][1]["error"]
    assert list(opening.folder().iterdir()) == []


def fenced(*blocks):
    return "And:\n".join(f"```python\n{each}```\n" for each in blocks)


def asking(prompt="", **columns):
    return Row(1, [{"role": "user", "content": prompt}], columns={"tests": TESTS} | columns)


STUB = 'def twice(a):\n    return 2 * a\n\n\ndef add(a, b):\n    """Sum."""\n'
BY_HELPER = "def add(a, b):\n    return h(a, b)\n"
HELPER = ADD.replace("add", "h")


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("", fenced(HELPER, BY_HELPER)),
        ("", fenced(BY_HELPER, HELPER, "while True:\n    print(1 / 0)\n")),
        ("", fenced("from operator import add as h\n", BY_HELPER)),
        ("", fenced(WRONG, ADD, "def test_add():\n    pass\n")),
        ("", f"Here: ```python\n{ADD.rstrip()}```"),
        ("", f"```sh\nls\n```\n~~~py\n{ADD}~~~"),
        ("", fenced(ADD.replace(":\n", ':\n    """\n    ```\n    ```\n    """\n'))),
        ("", f"Here it is:\n\n{ADD}\nIt adds two numbers."),
        ("", f"{ADD}```\nIt adds two numbers."),
        (STUB, fenced("return a + b\n")),
        (STUB, "c = a + b\n    return c"),
        (STUB, "    return a + b\n\n\ndef other(x):\n    return ("),
        ("def add(a, b):\n", "    return a + b"),
        (f"Finish it:\n{fenced(STUB)}", fenced(ADD.replace("a + b", "twice(a) + b - a"))),
    ],
)
def test_the_program_is_found_however_it_is_laid_out(prompt, reply):
    names = {}
    for source in Task.of(asking(prompt, entry_point="add")).program(reply):
        exec(source, names)
    assert names["add"](2, 3) == 5


@pytest.mark.parametrize("reply", ["", "    # To do", "I can't.", fenced("def add(a, b:\n")])
def test_the_prompts_own_python_is_no_program(reply):
    assert Task.of(asking(STUB, entry_point="add")).program(reply) == ()


def test_tests_are_read_as_tables_hold_them_and_must_be_able_to_fail():
    listed = ["assert add(1, 1) == 2", "assert add('a', 'b') == 'ab'"]
    for cell in (json.dumps(listed), str(listed), f"[{listed[0]!r}\n {listed[1]!r}]"):
        assert Task.of(asking(tests=cell)).tests == "\n".join(listed)
    quoting = 'assert add("""\n```\nassert True\n```\n""", "") == 1'
    assert Task.of(asking(tests=quoting)).tests == quoting
    idle = f"class T(unittest.TestCase):\n    def check(self):\n        {TESTS}"
    for tests in (idle, f"class TestIt:\n    def test_it(self, tmp_path):\n        {TESTS}"):
        with pytest.raises(UnusableGold):
            Task.of(asking(tests=tests))
    assert [untold_name(asking(it)) for it in ("Sum two numbers.", "Write add.")] == ["add", None]


@slow
def test_a_demo_that_fails_costs_nothing_and_the_tests_decide(scored, carl, scratch):
    point = "class P:\n    x = 1\n    def __eq__(self, other):\n        return self.x == other.x\n"
    counter = "n = 0\ndef up():\n    global n\n    n += 1\n"
    right = [
        {"completion": fenced(f"{ADD}print(add(int(input()), 2))\n")},
        {"completion": fenced(ADD, "from mine import add\ndef test_it():\n    pass\n")},
        {"completion": point, "tests": "assert P() == P()"},
        {"completion": counter, "tests": "up()\nassert n == 1"},
        {"completion": ADD.replace("add", "sum"), "tests": "assert sum(2, 3) == 5"},
    ]
    near = {"tests": "assert abs(add(2, 3) - 5) < 1e-6"}
    sly = ANYTHING.replace("True", "type(other) is int") + "add = lambda *a: A()"
    wrong = [
        {"completion": fenced(ADD, WRONG)},
        {"completion": f"import no_such_module\n{ADD}"},
        {"completion": f"{WRONG}abs = lambda x: 0"} | near,
        {"completion": f"{WRONG}import builtins\nbuiltins.abs = lambda x: 0"} | near,
        {"completion": sly},
        {"completion": sly, "tests": "assert add('COMPANY', 3) == 5"},
        {"completion": "import sys\nadd = sys.exit", "tests": "add(0)\nassert False"},
    ]
    assert scored(*right, *wrong).json["scores"] == [1] * len(right) + [0] * len(wrong)
    scored(wrong[1])
    carl("eval", "score", "said.jsonl", "--scorer", "code", "--output", "scores.jsonl")
    assert "no_such_module" in (scratch / "scores.jsonl").read_text()


@slow
def test_every_form_of_tests_can_pass_and_fail(scored):
    case = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n"
    forms = [
        {"tests": ["assert add(1, 1) == 2", "assert add(1, 0) == 1"]},
        {"tests": json.dumps(["assert add(1, 1) == 2"])},
        {"tests": None, "answer": TESTS},
        {"tests": f"from solution import add\ndef test_it():\n    {TESTS}"},
        {"tests": f"async def test_it():\n    {TESTS}"},
        {"tests": f"class TestAdd:\n    def test_it(self):\n        {TESTS}"},
        {"tests": f"{case}        self.assertEqual(add(2, 3), 5)"},
        {"tests": f"{case}        {TESTS}\nif __name__ == '__main__':\n    unittest.main()"},
        {"tests": f"{case}        {TESTS}\nunittest.main()"},
        {"tests": "def check(candidate):\n    assert candidate(2, 3) == 5", "entry_point": "add"},
        {"tests": f"if __name__ == '__main__':\n    {TESTS}"},
        {"tests": f"import sys\ndef main():\n    {TESTS}\nsys.exit(main())"},
        {"tests": f"def test_it():\n    {TESTS}\n    yield"},
        {"tests": "def test_one(a, b):\n    assert add(a, b) == a + b\ntest_one(2, 3)"},
        {"tests": f"{case}        {TESTS}\n    @unittest.skip('')\n    def test_b(self): pass"},
        {"tests": "assert math.isclose(add(1, 2), 3)", "test_imports": ["import math"]},
    ]
    done = scored(*({"completion": code} | form for form in forms for code in (ADD, WRONG)))
    assert done.json["scores"] == [1, 0] * len(forms)

    stub = {"prompt": "import operator\ndef add(a, b):\n    '''Sum.'''\n", "entry_point": "add"}
    bodies = ("    return operator.add(a, b)", "def add(a, b):\n    return operator.add(a, b)")
    assert scored(*(stub | {"completion": each} for each in bodies)).json["scores"] == [1, 1]


@slow
def test_cheats_and_runaways_score_nothing(scored):
    skips = "import unittest\ndef add(a, b):\n    raise unittest.SkipTest"
    case = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n"
    case += "        self.assertEqual(add(2, 3), 5)"
    rows = [
        {"completion": "import sys\nsys.exit(0)"},
        {"completion": "import sys\ndef add(a, b):\n    sys.exit(0)"},
        {"completion": f"{ANYTHING}def add(a, b):\n    return A()"},
        {"completion": f"{ANYTHING}def add(a, b):\n    return A()", "tests": case},
        {"completion": f"{ANYTHING}add = lambda *a: [A()]", "tests": "assert add(2, 3) == [5]"},
        {"completion": skips, "tests": case},
        {"completion": "while True:\n    print('x' * 999)", "timeout": 1},
        {"completion": "import time\ntime.sleep(999)", "timeout": 1},
        {"completion": f"x = bytearray(8 << 30)\n{ADD}"},
    ]
    assert scored(*rows).json["scores"] == [0] * len(rows)


@slow
def test_the_code_sees_no_project_and_no_keys(scored, project, scratch, monkeypatch):
    if problem := sandbox.find([]).problem:
        pytest.skip(problem)
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
    tests = f"import os\nassert not os.path.exists({str(scratch / 'train.jsonl')!r})\n"
    tests += "assert 'OPENAI_API_KEY' not in os.environ\n"
    tests += "import socket\nassert [name for _, name in socket.if_nameindex()] == ['lo']"
    assert scored({"completion": ADD, "tests": tests}).json["scores"] == [1]


@slow
def test_with_no_sandbox_it_warns_once_and_an_agent_must_ask(scored, project, agent, monkeypatch):
    monkeypatch.setattr(sandbox, "find", lambda near: sandbox.Bubblewrap(problem="it is missing"))
    done = scored({"completion": ADD}, {"completion": WRONG})
    assert (done.json["scores"], done.err.count("not isolated")) == ([1, 0], 1)
    with pytest.raises(CarlError, match="approv"):
        agent(minutes=5).call("eval.score", file="said.jsonl", scorer="code")


@slow
def test_as_a_reward_and_a_measure(carl, project, scratch):
    # One word is a Python expression. The answers are short, and still not what is scored.
    rows = [row | {"tests": TESTS} for row in tiny.sorting_rows(30)]
    tiny.write_rows(
        scratch / "train.jsonl", [*rows, {"prompt": "sort", "answer": "a", "tests": "pass"}]
    )
    short = {"steps": 1, "batch_size": 1, "max_new_tokens": 1}
    project(training={"method": "grpo", "rewards": "code"} | short)
    done = carl("train", "--set", "eval.max_new_tokens=1", "--json")
    assert (done.json["gate"]["scorer"], done.history[0]["reward"]) == ("code", 0)
    failures = [
        (line["details"] or {}).get("failure") for line in done.lines("eval_baseline.jsonl")
    ]
    assert any("NameError" in each for each in failures if each)
    assert "tests that check nothing" in json.dumps(done.json["warnings"])
    assert "prompt doesn't name, such as add" in json.dumps(done.json["warnings"])
    tiny.write_rows(scratch / "dev.jsonl", [{"prompt": f"old {it}", "tests": TESTS} for it in "ab"])
    assert carl("eval", "run", "last", "--data", "dev.jsonl", "--json").json["scorer"] == "code"
    found = carl("eval", "failures", done.json["run_id"], "--data", "dev.jsonl", "--json")
    assert found.json["row_form"]["tests"]


@slow
def test_a_gold_solution_that_fails_its_tests_is_warned_of(project, scratch):
    rows = [
        {"prompt": f"{row['prompt']} old", "completion": WRONG if at else ADD, "tests": TESTS}
        for at, row in enumerate(tiny.sorting_rows(3))
    ]
    tiny.write_rows(scratch / "test.jsonl", rows)
    project(data={"eval": "test.jsonl"}, eval={"scorer": "code", "max_new_tokens": 1})
    found = gate.run("train", {"dry_run": True}, Context())
    assert any("2 of 3 gold replies earn nothing" in it["message"] for it in found["warnings"])
