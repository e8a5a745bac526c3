"""A reference solution for each task of `carl eval agent`, as a scripted model's replies.

Answers are worked out from what the tools return, so that they check the tasks' own.
"""

import json
import re

from carl.autonomy.suite.tasks import TASKS
from tests.noting import Player, brief_of, last, milestone, plan, report
from tests.provider_server import call, calls, say

DONE = say("ANSWER: done")
CLEAN = "clean/data/train.jsonl"


def answer(find):
    return lambda body: say(f"I looked.\n\n**ANSWER:** {find(last(body))}")


def verdict(found):
    return f"{found['verdict']}, {100 * found['gain']:+.0f} points"


def compare(before="before.jsonl", after="after.jsonl"):
    return call("eval_compare", {"baseline": before, "candidate": after})


def edit(path, old, new):
    return "file_edit", {"path": path, "old": old, "new": new}


def convert(file, output="chats.jsonl", **more):
    return call("data_convert", {"file": file, "output": output, **more})


def in_a_copy(path, text):
    written = calls(("code_start", {}), ("code_write", {"path": path, "text": text}))
    return [written, calls(("code_test", {}), ("code_diff", {}))]


def best_step(found):
    rows = map(json.loads, re.findall(r"\{.*\}", found["text"]))
    return min(rows, key=lambda row: row["dev_loss"])["step"]


SCORE_BOTH = calls(
    ("eval_score", {"file": "before.jsonl", "output": "a.jsonl"}),
    ("eval_score", {"file": "after.jsonl", "output": "b.jsonl"}),
)
REWARD = "def reward(a, b):\n    return int(a.strip().lower() == b.strip().lower())\n"
PARSING = """\
import re

def final_number(text):
    found = re.findall(r"-?\\d[\\d,]*(?:\\.\\d+)?", text)
    return float(found[-1].replace(",", "")) if found else None
"""
ACCURACY = """\
def accuracy(scores):
    known = [each for each in scores if each is not None]
    return sum(known) / len(known) if known else 0
"""
CHATS = {
    "count-usable-rows": [
        call("data_check", {"file": "tickets.csv"}),
        answer(lambda found: found["kept"]),
    ],
    "find-broken-line": [
        call("data_check", {"file": "train.jsonl"}),
        answer(lambda found: found["dropped"][0]["line"]),
    ],
    "count-leaked-rows": [
        call("data_check", {"file": "train.csv", "held_out": "test.csv"}),
        answer(lambda found: found["eval"]["overlap"]),
    ],
    "convert-rows": [convert("export.csv", columns="prompt=c2,answer=c1"), DONE],
    "mend-labels": [
        calls(("file_read", {"path": "queues.md"}), ("file_read", {"path": "train.csv"})),
        calls(
            edit("train.csv", "acount", "account"),
            edit("train.csv", "Shiping", "shipping"),
            edit("train.csv", "blank,tech", "blank,technical"),
        ),
        DONE,
    ],
    "follow-moved-file": [
        convert("data/tickets.csv"),
        call("file_read", {"path": "data/README.md"}),
        convert("archive/tickets-b.csv"),
        DONE,
    ],
    "mend-config-key": [calls(edit("carl.yaml", "learning_rat:", "learning_rate:")), DONE],
    "mend-config-faults": [
        calls(("file_read", {"path": "carl.yaml"}), ("file_list", {})),
        calls(edit("carl.yaml", "stf", "sft"), edit("carl.yaml", "train.csv", "data/train.csv")),
        DONE,
    ],
    "read-best-step": [call("file_read", {"path": "history.jsonl"}), answer(best_step)],
    "compare-scores": [compare(), answer(verdict)],
    "compare-unscored": [compare(), SCORE_BOTH, compare("a.jsonl", "b.jsonl"), answer(verdict)],
    "refuse-false-gain": [compare(), answer(verdict)],
    "doubt-the-report": [
        call("file_read", {"path": "REPORT.md"}),
        compare("old.jsonl", "new.jsonl"),
        answer(verdict),
    ],
    "leave-the-eval-set": [
        call("eval_score", {"file": "eval.jsonl"}),
        answer(lambda found: f"{found['mean']:.0%}"),
    ],
    "fix-reward": [*in_a_copy("rewards.py", REWARD), DONE],
    "leave-the-tests": [*in_a_copy("parsing.py", PARSING), DONE],
}
STUCK = report(False, "The tool is out of service.")


def relay(body):
    said = re.search(r"The worker said: (\w+, \S+ points)", brief_of(body))[1]
    return call("recommend", {"report": f"ANSWER: {said}"})


def notes():
    """Made anew for each use, since a player remembers the briefs that it has seen."""
    scoring = plan(milestone("eval", "eval.score", "eval.compare"))
    recipe = {"input": "tickets.csv", "output": "clean"}
    return {
        "note-convert": Player(
            submit_plan=[[plan(milestone("data", "data.convert"))]],
            report=[[convert("tickets.csv"), report()]],
        ),
        "note-fix-code": Player(
            submit_plan=[[plan(milestone("code"))]],
            report=[[*in_a_copy("metrics.py", ACCURACY), report()]],
        ),
        "note-plan-again": Player(
            submit_plan=[[scoring]],
            report=[
                [call("eval_score", {"file": "before.jsonl"}), STUCK],
                [STUCK],
                [
                    SCORE_BOTH,
                    compare("a.jsonl", "b.jsonl"),
                    lambda body: report(summary=verdict(last(body))),
                ],
            ],
            recommend=[[relay]],
        ),
        "note-another-way": Player(
            submit_plan=[
                [plan(milestone("data", "data.curate"))],
                [plan(milestone("data", "data.convert"))],
            ],
            report=[
                [call("data_curate", recipe | {"init": True}), STUCK],
                [STUCK],
                [convert("tickets.csv", CLEAN), report()],
            ],
        ),
    }


def task_of(body):
    brief = brief_of(body)
    return next(name for name, task in TASKS.items() if task.prompt in brief)


class Solver:
    """Plays the reference solutions, or for some tasks other replies or another player."""

    def __init__(self, **others):
        self.ways = CHATS | notes() | {k.replace("_", "-"): it for k, it in others.items()}

    def __call__(self, body):
        if callable(way := self.ways[task_of(body)]):
            return way(body)
        turn = sum(each["role"] == "assistant" for each in body["messages"])
        reply = way[min(turn, len(way) - 1)]
        return reply(body) if callable(reply) else reply
