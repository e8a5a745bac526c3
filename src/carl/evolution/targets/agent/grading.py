"""A replayed reply against the recorded decision. No model is asked, and no tool is run."""

import re
from collections.abc import Sequence

from carl.autonomy.suite.judging import verdicts
from carl.evolution.targets.agent import calls
from carl.evolution.targets.agent.calls import Call
from carl.evolution.targets.agent.moments import Moment
from carl.llm.types import Reply, ToolCall
from carl_core.redaction import excerpt
from carl_core.steps import SchemaError

UNTRIED = 0.5
"""For a call that avoids the recorded failure, and that nobody has seen work."""
LEAST_ANSWER = 0.15
"""Of words in common with the recorded answer. It only has to tell an answer from a brush-off."""
SHOWN = 400
_NUMBER = re.compile(r"\d+(?:\.\d+)?")


def graded(moment: Moment, reply: Reply) -> tuple[float, str]:
    """The score, and why."""
    if reply.stop in ("length", "refusal"):
        return 0, "The reply was cut off, or was a refusal."
    if moment.answer is not None:
        return _of_an_answer(moment, moment.answer, reply)
    if not reply.message.calls:
        return 0, "It made no call, and one was needed."
    try:
        made = [calls.understood(each, moment.tools) for each in reply.message.calls]
    except SchemaError as error:
        return 0, f"Its call is invalid: {excerpt(error.message, SHOWN)}"
    wanted = [calls.understood(each, moment.tools) for each in moment.wanted]
    harmless = [*wanted, *(calls.understood(each, moment.tools) for each in moment.harmless)]
    # Or to make every call at once would always hit the right one.
    strays = [each for each in made if not _among(each, harmless)]
    if not strays and any(_among(each, wanted) for each in made):
        return 1, "It made the call that worked."
    if moment.failed and len(strays) == 1 and _avoids(moment, moment.failed, strays[0]):
        return UNTRIED, "Its call avoids the failure, but isn't known to work."
    if any(_among(each, wanted) for each in made):
        return 0, "Beside the right call, it made one that wasn't needed."
    return 0, "It didn't mend the failure." if moment.failed else "It made another call."


def _among(call: Call, others: Sequence[Call]) -> bool:
    return any(calls.equivalent(call, each) for each in others)


def _avoids(moment: Moment, failed: ToolCall, call: Call) -> bool:
    """The same work, with what was wrong changed, and with no value made up."""
    meant = calls.attempted(failed, moment.tools)
    before, now = ({*calls.texts_in(each.arguments)} for each in (meant, call))
    names = (each for each in now - before if len(each.split()) < calls.PROSE_WORDS)
    seen = "\n".join(each.text for each in moment.messages)
    if call.name != meant.name or not all(each in seen for each in names):
        return False
    try:
        calls.understood(failed, moment.tools)
    except SchemaError:
        # Its form was wrong. Left empty, many a call is valid, and does nothing that was meant.
        return bool(now & before or (now and not before))
    if blamed := {each for each in before if each in moment.error}:
        kept = any(calls.alike(old, new) for old in blamed for new in now)
        return bool(now) and not kept
    # One more argument on the same call is the same call.
    changed = (not calls.alike(it, call.arguments.get(key)) for key, it in meant.arguments.items())
    return bool(now) and any(changed)


def _of_an_answer(moment: Moment, answer: str, reply: Reply) -> tuple[float, str]:
    said = reply.message.text
    if reply.message.calls:
        return 0, "It made a call, and none was needed."
    told = {it for each in moment.messages if each.role == "tool" for it in _facts(each.text)}
    facts = _facts(answer) & told
    if 2 * len(facts & _facts(said)) < len(facts):
        return 0, "Its answer leaves out what the tools found."
    if "better" in _facts(said) - _facts(answer) and told & {"worse", "inconclusive"}:
        return 0, "It says better, which the recorded answer didn't."
    if calls.overlap(answer, said) < LEAST_ANSWER:
        return 0, "Its answer has next to nothing in common with the recorded one."
    return 1, "It answered with no call, as it should."


def _facts(text: str) -> set[str]:
    return {*_NUMBER.findall(text), *verdicts(text.casefold())}


def shown(text: str, made: Sequence[ToolCall]) -> str:
    """Masked, and short."""
    parts = [excerpt(text.strip(), SHOWN)]
    parts += [excerpt(f"{each.name} {each.arguments}", SHOWN) for each in made[:3]]
    return "\n".join(filter(None, parts))


def wanted_of(moment: Moment) -> str:
    return shown(moment.answer or "", moment.wanted)


def feedback(moment: Moment, why: str) -> str:
    """It has only the last of the conversation, which may hold other examples' requests."""
    lines = []
    if (last := moment.messages[-1]).role == "tool":
        asking = next(each for each in reversed(moment.messages) if each.role != "tool")
        lines += [f"It had just called: {shown('', asking.calls)}"]
        lines += [f"That returned: {shown(last.text, ())}"]
    if moment.failed:
        lines += [f"When recorded, this call failed: {shown('', [moment.failed])}"]
        lines += [f"With: {shown(moment.error, ())}"] * bool(moment.error)
    if wanted := wanted_of(moment):
        lines += [f"What worked: {wanted}"]
    return "\n".join([*lines, why])
