"""One question to the chat model, outside a turn, whose answer must pass a check."""

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from carl.llm import choosing
from carl.llm.types import Message, Model, Request, Tool
from carl.runtime.operation import Context, Use
from carl_core.errors import CarlError, InputError
from carl_core.redaction import mask

ATTEMPTS = 3
LONGEST_REPLY = 2000
Answer = TypeVar("Answer")


def chosen(context: Context, provider: str | None) -> choosing.Choice | None:
    """None for an agent, whose call would escape its session's cap."""
    return None if context.principal.is_agent else choosing.choose(context, provider)


def uses(context: Context, provider: str | None) -> Iterator[Use]:
    if choice := chosen(context, provider):
        yield from choosing.uses(choice)


def consult(
    model: Model,
    kind: str,
    system: str,
    question: str,
    form: Tool,
    accept: Callable[[dict[str, Any]], Answer],
) -> Answer:
    """What `accept` refuses goes back to the model, with the reason."""
    messages = [Message("user", mask(question).encode(errors="replace").decode())]
    system += f" Answer by calling {form.name}; failing that, with its arguments as JSON alone."
    for _ in range(ATTEMPTS):
        request = Request(system, (*messages,), [form], min(LONGEST_REPLY, model.window // 5))
        said = model.complete(request, kind).message
        written = said.calls[0].arguments if said.calls else said.text
        try:
            return accept(_object_in(written))
        except InputError as error:
            fault = mask(f"{error.message} {error.hint or ''}").strip()
        messages.append(said if said.calls or said.text.strip() else Message("assistant", "?"))
        told = [Message("tool", fault, call_id=call.id, is_error=True) for call in said.calls]
        messages += told or [Message("user", fault)]
    raise CarlError(
        "carl.llm.bad_proposal",
        f"{model.name} gave no usable answer in {ATTEMPTS} tries. Of the last: {fault}",
        "Nothing was written. Try a larger model, or give the values yourself.",
    )


def _object_in(text: str) -> dict[str, Any]:
    """Small models wrap it in prose or a fence."""
    try:
        found: dict[str, Any] = json.JSONDecoder().raw_decode(text[text.index("{") :])[0]
    except (ValueError, RecursionError) as error:
        raise unusable("That is not a whole JSON object.") from error
    return found


def texts(answer: dict[str, Any], key: str) -> list[str]:
    found = answer.get(key)
    if not isinstance(found, list) or not all(isinstance(each, str) for each in found):
        raise unusable(f"'{key}' must be a list of strings.")
    return found


def unusable(fault: str) -> InputError:
    return InputError("carl.llm.bad_proposal", fault)
