"""Preference pairs. Both replies of one were really given, and one came out better."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from carl.agent.trajectories.blame import fault_of
from carl.agent.trajectories.rows import Row, Writing, arguments_of, is_good, is_whole, turns
from carl.agent.trajectories.trajectory import Trajectory
from carl.llm.types import Message
from carl_core.hashing import hash_value

NONE = (
    "A pair needs a failed call that the next reply corrected, or the same request, "
    "in the same context, done well once and badly once."
)
NOT_WHOLE = "a failed reply that is empty, or whose arguments aren't JSON"


def preference(found: Iterable[Trajectory], writing: Writing) -> Iterator[Row]:
    alike: dict[str, list[Trajectory]] = {}
    for each in found:
        if each.messages and each.succeeded is not None:
            shown = [each.system, [*map(asdict, each.tools)], _gist(each.sent_before(1))]
            alike.setdefault(hash_value(shown), []).append(each)
        if each.succeeded:
            yield from _corrections(each, writing)
    for group in alike.values():
        good = [each for each in reversed(group) if each.succeeded]
        for bad in (each for each in group if not each.succeeded):
            partings = ((it, at) for it in good if (at := _parting(it, bad)))
            if not (parting := next(partings, None)):
                writing.left_out["it failed, and was never done well from the same point"] += 1
            elif not is_whole(bad.messages[at := parting[1]]):
                writing.left_out[NOT_WHOLE] += 1
            else:
                yield _pair(bad, at, parting[0].messages[at], bad.messages[at], writing)


def _corrections(it: Trajectory, writing: Writing) -> Iterator[Row]:
    """Only the very next good reply: a later one may rest on what was learnt in between."""
    failed: list[int] = []
    for at, reply in enumerate(it.messages):
        if _has_a_fault(it, at):
            failed.append(at)
        elif reply.role == "assistant":
            for wrong in (each for each in failed if _corrects(it, at, each)):
                # Its words may speak of the failure, which hasn't happened in the prompt.
                chosen, rejected = (replace(it.messages[n], text="") for n in (at, wrong))
                if not is_whole(rejected):
                    writing.left_out[NOT_WHOLE] += 1
                elif _gist([chosen]) != _gist([rejected]):
                    yield _pair(it, wrong, chosen, rejected, writing)
            failed = []


def _has_a_fault(it: Trajectory, at: int) -> bool:
    return any(map(fault_of, it.decisions_of(at)))


def _corrects(it: Trajectory, right: int, wrong: int) -> bool:
    called = {each.operation for each in it.decisions_of(right)}
    meant = {each.operation for each in it.decisions_of(wrong)} - {None}
    return bool(called) and is_good(it, right) and meant <= called


def _parting(good: Trajectory, bad: Trajectory) -> int | None:
    """Where they first did different things, if it is there that the bad one went wrong."""
    for at in range(1, min(len(good.messages), len(bad.messages))):
        if _gist(good.sent_before(at + 1)) != _gist(bad.sent_before(at + 1)):
            same_so_far = _gist(good.sent_before(at)) == _gist(bad.sent_before(at))
            last = all(each.role == "tool" for each in bad.messages[at + 1 :])
            wrong = bad.messages[at].role == "assistant" and (last or _has_a_fault(bad, at))
            return at if same_so_far and wrong and is_good(good, at) else None
    return None


def _gist(messages: Sequence[Message]) -> list[Any]:
    """Without the calls' ids, and the words that go with a call."""
    return [
        [it.role, [[c.name, arguments_of(c)] for c in it.calls] or it.text.strip()]
        for it in messages
    ]


def _pair(of: Trajectory, at: int, chosen: Message, rejected: Message, writing: Writing) -> Row:
    before = of.sent_before(at)
    *prompt, better = turns(of.system, [*before, chosen], [len(before)])
    worse = turns(of.system, [*before, rejected], [len(before)])[-1]
    return writing.row(of, at, prompt=prompt, chosen=[better], rejected=[worse])
