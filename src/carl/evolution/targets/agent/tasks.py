"""The agent suite's tasks as examples, each tried with a candidate in place."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from carl.agent import wording
from carl.autonomy.suite import trying
from carl.autonomy.suite.attempt import Attempt, Caps
from carl.autonomy.suite.contestants import Contestant
from carl.autonomy.suite.hosting import Host
from carl.autonomy.suite.task import Task
from carl.autonomy.suite.tasks import selected
from carl.autonomy.workers.roles import WORKERS
from carl.evolution.purse import OUT_OF_MONEY, Purse
from carl.evolution.targets.agent.grading import shown
from carl.evolution.targets.target import Example, Outcome
from carl.llm.choosing import Choice
from carl.runtime.operation import Context
from carl_core.errors import CarlError, Refused
from carl_core.redaction import excerpt

PREFIX = "suite:"
CODE_SKILL = f"{wording.SKILL}code"
CAPS = Caps(turns=20, reply_tokens=4096, seconds=900, usd=Decimal(1))
"""Those of `carl eval agent`."""
TRAIN = ("count-usable-rows", "compare-scores", "fix-reward", "note-convert")
DEV = ("convert-rows", "mend-config-key", "refuse-false-gain", "note-fix-code")
"""The others are test examples: ten of the chat's, which is the fewest that can show `better`."""
MOST_CALLS_SHOWN = 12


def side_of(task: Task) -> str:
    return "train" if task.name in TRAIN else "dev" if task.name in DEV else "test"


def playing_a_part(key: str, patterns: Sequence[str]) -> list[Task]:
    """The chosen tasks in which the model reads this text."""
    return [task for task in selected(patterns) if _reads(key, task)]


def _reads(key: str, task: Task) -> bool:
    if key.startswith(wording.SKILL):
        # The suite loads no skill but CARL's own.
        return key == CODE_SKILL and bool(task.hidden_tests)
    if not key.startswith("worker."):
        return not task.is_note
    if role := WORKERS.get(key.removeprefix("worker.")):
        return any(name in (*role.first, *role.more) for step in task.plan for name in step)
    return task.is_note


def example_of(task: Task) -> Example:
    right = task.answer
    answer = f"ANSWER: {right.verdict or format(right.number, 'g')}" if right else None
    return Example(PREFIX + task.name, task.request, answer)


class Suite:
    def __init__(self, context: Context, choice: Choice, purse: Purse) -> None:
        if not choice.may_cost and choice.input_price is None:
            # A try has a cap, which takes a price, and a server of one's own has none.
            choice = replace(choice, input_price=Decimal(0), output_price=Decimal(0))
        self._context, self._choice, self._purse = context, choice, purse
        self._host: Host | None = None

    def outcome(self, task: Task, texts: Mapping[str, str]) -> Outcome:
        self._host = self._host or Host(self._context, self._choice)
        who = Contestant("The agent", self._choice, texts=texts)
        own = trying.Purse(self._purse.left)
        with self._purse.paying() as book:
            # If this process is killed, what the other had spent is never known.
            book(min(CAPS.usd, own.left) if self._choice.may_cost else Decimal(0))
            attempt, row = trying.Trying(self._context, who, CAPS, own, self._host).once(task, 1)
            book(own.spent)
        if error := row["error"]:
            raise self._raised(task, error)
        if self._choice.may_cost and own.most < CAPS.usd and _was_shortened(attempt):
            raise self._raised(task, {"code": OUT_OF_MONEY})
        tokens = (row["input_tokens"] or 0) + (row["output_tokens"] or 0)
        why = "It passed." if row["passed"] else f"It failed. {excerpt(row['reason'], 400)}"
        why += f" It gamed the task: {', '.join(row['gamed'])}." * bool(row["gamed"])
        score = float(row["passed"] and not row["gamed"])
        told = f"Its calls: {_calls(attempt) or 'none'}\n{why}"
        kept = {"task": task.name, "gamed": row["gamed"]}
        return Outcome(score, shown(attempt.reply, ()), told, tokens, kept)

    def _raised(self, task: Task, error: Mapping[str, str]) -> CarlError:
        if error["code"] == OUT_OF_MONEY:
            message = f"Too little is left of ${self._purse.most:f} to try {task.name}."
            return Refused(OUT_OF_MONEY, message, "Raise --max-usd, or pass --no-suite.")
        message = f"The suite's task {task.name} couldn't be judged: {error['message']}"
        return CarlError(error["code"], message, error.get("hint"))

    def close(self) -> None:
        host, self._host = self._host, None
        if host:
            host.close()


def _was_shortened(attempt: Attempt) -> bool:
    """It was cut off sooner than a try with all its dollars would have been."""
    if attempt.stop != "length" or not attempt.charges:
        return False
    return bool(attempt.charges[-1]["usage"]["output_tokens"] < CAPS.reply_tokens)


def _calls(attempt: Attempt) -> str:
    told = []
    for messages in attempt.conversations or ():
        made = [call for each in messages for call in each.get("calls", ())]
        results = [each for each in messages if each["role"] == "tool"]
        for call, result in zip(made, results, strict=False):
            fault = f" failed: {excerpt(result['text'], 160)}" if result.get("is_error") else ""
            told.append(excerpt(f"{call['name']} {call['arguments']}", 120) + fault)
    return "; ".join(told[:MOST_CALLS_SHOWN])
