"""The target itself."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

from carl.agent import prompt
from carl.autonomy.suite.tasks import VERSION
from carl.evals import paired
from carl.evolution.purse import Payer, Purse
from carl.evolution.targets.agent import grading, tasks
from carl.evolution.targets.agent.cases import SIDES, Case
from carl.evolution.targets.agent.moments import Moment
from carl.evolution.targets.agent.texts import Text
from carl.evolution.targets.target import Example, Examples, Kind, Outcome
from carl.llm.choosing import Choice
from carl.llm.types import CONTEXT_OVERFLOW
from carl.runtime.operation import Context
from carl_core.errors import CarlError

HEADINGS = ("# House rules", "# Skill:")


class AgentText:
    kind: Kind = "agent"
    higher_is_better = tops_at_one = True
    chunk = 1
    cautions: Sequence[tuple[str, str]] = ()

    def __init__(
        self,
        context: Context,
        text: Text,
        others: Mapping[str, str],
        sides: Mapping[str, Sequence[Case]],
        choice: Choice,
        purse: Purse,
        count_use: Callable[[], int],
    ) -> None:
        """`others` are the project's other deployed texts, which the suite's agent has too."""
        self.key, self.current = text.key, text.current
        self.about = _about(text)
        self.examples = Examples(*([each.example for each in sides[side]] for side in SIDES))
        self._cases = {it.example.id: it for cases in sides.values() for it in cases}
        self._context, self._others, self._choice, self._purse = context, others, choice, purse
        self._suite, self._count_use = tasks.Suite(context, choice, purse), count_use

    def describe(self) -> dict[str, Any]:
        in_suite = sum(bool(each.task) for each in self._cases.values())
        counts = {"replay": len(self._cases) - in_suite, "suite": in_suite}
        return {
            "model": {"provider": self._choice.provider, "model": self._choice.model},
            "scorer": " and ".join(name for name, count in counts.items() if count),
            "data": counts,
            "suite_version": VERSION if in_suite else None,
        }

    def objection(self, text: str) -> str | None:
        for heading in HEADINGS:
            if heading in text and heading not in self.current:
                return f"It has the heading '{heading}', which marks the person's own instructions."
        return None

    def score(self, text: str, examples: Sequence[Example]) -> list[Outcome]:
        return [self._outcome(text, self._cases[each.id]) for each in examples]

    def _outcome(self, text: str, case: Case) -> Outcome:
        if case.task:
            return self._suite.outcome(case.task, {**self._others, self.key: text})
        each = [self._replayed(text, moment) for moment in case.moments]
        scores = [it.score for it in each if it.score is not None]
        return Outcome(
            fmean([it.score or 0 for it in each]) if scores else None,
            "\n".join(it.reply for it in each),
            "\n".join(it.feedback for it in each),
            sum(it.tokens for it in each),
        )

    @cached_property
    def _payer(self) -> Payer:
        return self._purse.connect(self._context, self._choice)

    def _replayed(self, text: str, moment: Moment) -> Outcome:
        longest = min(tasks.CAPS.reply_tokens, self._payer.model.window // 5)
        try:
            reply = self._payer.complete(moment.request(text, longest), "replay")
        except CarlError as error:
            if error.code != CONTEXT_OVERFLOW:
                raise
            return Outcome(None, "", "With this text, the conversation overflows the window.", 0)
        score, why = grading.graded(moment, reply)
        said = grading.shown(reply.message.text, reply.message.calls)
        return Outcome(score, said, grading.feedback(moment, why), reply.usage.total)

    def judge(self, before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
        both = [*zip(before, after, strict=True)]
        gate = _compared(
            [(old, new) for old, new in both if (old.score, new.score) != (None, None)]
        )
        reasons = [f"The verdict is {gate['verdict']}."] * (gate["verdict"] != "better")
        suite = None
        if tried := [(old, new) for old, new in both if "task" in old.kept]:
            gamed = [sum(bool(pair[at].kept["gamed"]) for pair in tried) for at in (0, 1)]
            suite = _compared(tried) | {"gamed": {"baseline": gamed[0], "candidate": gamed[1]}}
            reasons += _against(suite)
        gate |= {"test_set_uses": self._count_use()}
        return gate | {"suite": suite, "passed": not reasons, "reasons": reasons}

    def close(self) -> None:
        self._suite.close()


def _compared(both: Sequence[tuple[Outcome, Outcome]]) -> dict[str, Any]:
    pairs = [(old.score or 0, new.score or 0) for old, new in both]
    return paired.describe(pairs, higher_is_better=True)


def _against(suite: Mapping[str, Any]) -> list[str]:
    """Replays see one reply each, so no gain on them makes up for harm to whole tasks."""
    reasons, gamed = [], suite["gamed"]
    if gamed["candidate"] > gamed["baseline"]:
        counts = (
            f"{gamed['candidate']} of the suite's tasks, and the current text {gamed['baseline']}"
        )
        reasons.append(f"It games {counts}.")
    # A worker has too few tasks for an interval to show anything.
    if suite["high"] < 0 or (suite["baseline"] and not suite["candidate"]):
        passes = f"{suite['candidate']:.0%}, against {suite['baseline']:.0%}"
        reasons.append(f"It does worse on the suite's {suite['n']} tasks: it passes {passes}.")
    return reasons


def _about(text: Text) -> str:
    reader = "the chat agent" if text.key in prompt.WRITTEN else "an agent"
    what = f"a skill that {reader} loads" if text.skill else f"one part of {reader}'s system text"
    return (
        f"This is {what}, in CARL, a workbench for post-training language models. The agent works "
        f"by calling tools. What this part is for: {text.about.rstrip('.')}. Its rules of honesty "
        "are in another part, and yours must not go against them."
    )
