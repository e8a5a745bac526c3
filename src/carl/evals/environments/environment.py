"""A class with `reset`, `step` and `score`, and what each of them may return."""

import inspect
import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from carl.data.rows import Message, Row
from carl.evals.calling import call_with
from carl.evals.scorers import Attempt, Score
from carl.runtime.manual import page
from carl_core.errors import InputError

METHODS = ("reset", "step", "score")
USUAL_TURNS = 8
ROLES = ("system", "user", "assistant", "tool")
HINT = f"{page('environments.md')} says what reset, step and score take and return."


class Environment:
    """It stands wherever a scorer does, and is played by `episodes.play`."""

    def __init__(self, name: str, kind: type) -> None:
        self.name, self._kind = name, kind
        if missing := [each for each in METHODS if not callable(getattr(kind, each, None))]:
            raise self._invalid(f"has no method {' or '.join(missing)}")
        self.max_turns: int = self._setting("max_turns", int, USUAL_TURNS)
        self.best: float | None = self._setting("best", int | float, None)
        self.system_prompt: str | None = self._setting("system_prompt", str, None)
        self.tools = [*map(self._tool, self._setting("tools", list | tuple, ()))]
        if self.max_turns < 1:
            raise self._invalid("has max_turns under 1")

    def __call__(self, attempts: Sequence[Attempt], step: int = 0) -> list[Score]:
        played = [attempt.played for attempt in attempts if attempt.played]
        if len(played) < len(attempts):
            raise InputError(
                "carl.usage.invalid",
                f"{self.name} is an environment: it plays with a model, and can't score a file.",
                f"Use `carl eval run MODEL --data FILE --scorer {self.name}`.",
            )
        return played

    def begin(self) -> "Session":
        return Session(self._kind())

    def _setting(self, name: str, kind: Any, usual: Any) -> Any:
        if (value := getattr(self._kind, name, None)) is None:
            return usual
        if isinstance(value, bool) or not isinstance(value, kind):
            raise self._invalid(f"has a {name} that is a {type(value).__name__}")
        return value

    def _tool(self, given: Any) -> dict[str, Any]:
        function = given.get("function", given) if isinstance(given, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise self._invalid("has a tool that is not a JSON schema with a name")
        return {"type": "function", "function": function}

    def _invalid(self, fault: str) -> InputError:
        return InputError("carl.scorer.invalid", f"The environment {self.name} {fault}.", HINT)


class Session:
    """One episode's instance of the class."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance

    def reset(self, row: Row, seed: int) -> list[Message]:
        """The messages that the episode opens with."""
        asked = {"prompt": row.prompt[-1]["content"], "messages": row.prompt}
        given = deepcopy({"answer": row.gold, "seed": seed, **row.columns, **asked})
        opening = call_with(self._instance.reset, given | {"row": given})
        if opening is None:
            return list(row.prompt)
        if isinstance(opening, str):
            return [*row.prompt[:-1], {"role": "user", "content": opening}]
        return _messages(opening, "reset")

    def step(self, reply: str, calls: Sequence[dict[str, Any]]) -> list[Message] | None:
        """What the model is told next. None ends the episode."""
        step = self._instance.step
        more = {"calls": deepcopy(list(calls))} if _takes(step, "calls") else {}
        told = call_with(lambda: step(reply, **more), {})
        # One result for each call is none when the model has given its answer.
        if told is None or (not calls and isinstance(told, list) and not told):
            return None
        texts = [told] if isinstance(told, str) else told
        if not (isinstance(texts, list) and texts and all(isinstance(it, str) for it in texts)):
            return _messages(told, "step")
        if not calls:
            return [{"role": "user", "content": "\n".join(texts)}]
        if len(texts) == 1:
            texts = texts * len(calls)
        if len(texts) != len(calls):
            raise ValueError(f"step returned {len(texts)} results for {len(calls)} calls")
        return [
            {"role": "tool", "content": text, "name": call["name"], "tool_call_id": call["id"]}
            for call, text in zip(calls, texts, strict=True)
        ]

    def score(self) -> Score:
        value = call_with(self._instance.score, {})
        if isinstance(value, str) or not (value is None or hasattr(value, "__float__")):
            raise TypeError(f"score returned a {type(value).__name__}, not a number")
        value = math.nan if value is None else float(value)
        return Score(value) if math.isfinite(value) else Score(None, "missing")

    def close(self) -> None:
        if close := getattr(self._instance, "close", None):
            call_with(close, {})


def _takes(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _messages(given: Any, method: str) -> list[Message]:
    turns = [given] if isinstance(given, dict) else given
    if not (isinstance(turns, list) and turns and all(map(_is_message, turns))):
        raise TypeError(
            f"{method} returned a {type(given).__name__} that is not text, messages "
            "(each with a role and a text content) or None"
        )
    if turns[-1]["role"] == "assistant":
        raise ValueError(f"{method} returned messages that end with the assistant's own")
    return deepcopy(turns)


def _is_message(turn: Any) -> bool:
    is_turn = isinstance(turn, dict) and turn.get("role") in ROLES
    return is_turn and isinstance(turn.get("content"), str)
