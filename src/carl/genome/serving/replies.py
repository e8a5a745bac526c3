"""Answers, models and errors in OpenAI's shapes."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import JSONResponse

from carl.genome.artifact import Artifact
from carl.genome.serving.answering import STOPPING, TOO_LONG, Answer, Choice
from carl.genome.serving.seating import BUSY
from carl.genome.serving.service import BASE
from carl_core.errors import CarlError, InputError, Refused
from carl_core.redaction import mask

Json = dict[str, Any]
BAD_KEY, NO_ROUTE, TOO_LARGE = (f"carl.serve.{it}" for it in ("bad_key", "no_route", "too_large"))
NO_MODEL = "carl.serve.no_model"
_STATUSES = {
    BAD_KEY: 401,
    **dict.fromkeys((NO_ROUTE, NO_MODEL, "carl.genome.not_found", "carl.genome.gone"), 404),
    "carl.serve.bad_method": 405,
    TOO_LARGE: 413,
    BUSY: 429,
    **dict.fromkeys(("carl.genome.damaged", "carl.adapter.unavailable"), 500),
    **dict.fromkeys((STOPPING, "carl.serve.out_of_memory"), 503),
}
# Clients look for these.
_OPENAI_CODES = {
    BAD_KEY: "invalid_api_key",
    NO_MODEL: "model_not_found",
    TOO_LONG: "context_length_exceeded",
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def status_of(error: CarlError) -> int:
    usual = 400 if isinstance(error, InputError) else 403 if isinstance(error, Refused) else 500
    return _STATUSES.get(error.code, usual)


def fault(error: CarlError) -> Json:
    status = status_of(error)
    told = {
        "message": mask(f"{error.message} {error.hint or ''}".strip()),
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": error.context.get("param"),
        "code": _OPENAI_CODES.get(error.code, error.code),
    }
    return {"error": told}


def refusal(error: CarlError) -> JSONResponse:
    status = status_of(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 500: {"X-Should-Retry": "false"}}
    return JSONResponse(fault(error), status, headers.get(status))


def model(name: str, created: float, artifact: Artifact | None = None) -> Json:
    own = {"artifact": artifact.id, "description": artifact.description} if artifact else {}
    return {"id": name, "object": "model", "created": int(created), "owned_by": "carl", **own}


def _envelope(answer: Answer, kind: str, choices: Sequence[Json]) -> Json:
    artifact, named = answer.artifact, answer.route.named or answer.artifact
    return {
        "id": answer.id,
        "object": kind if answer.asked.is_chat else "text_completion",
        "created": answer.created,
        "model": named.name if named else BASE,
        "artifact": artifact.id if artifact else None,
        "recall": answer.recall,
        **({"prompt": answer.prompt.artifact} if answer.prompt else {}),
        "choices": choices,
    }


def _choice(answer: Answer, choice: Choice, key: str) -> Json:
    said: Json = {key: {"role": "assistant", "content": choice.text}}
    if choice.calls:
        calls = [it | {"index": at} if key == "delta" else it for at, it in enumerate(choice.calls)]
        said[key] |= {"content": choice.text or None, "tool_calls": calls}
    said = said if answer.asked.is_chat else {"text": choice.text}
    return {"index": choice.index, **said, "logprobs": None, "finish_reason": choice.finish_reason}


def _usage(answer: Answer) -> Json:
    asked, said = answer.prompt_tokens, answer.completion_tokens
    counts = {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}
    return {"usage": counts}


def whole(answer: Answer) -> Json:
    choices = [_choice(answer, it, "message") for _, it in sorted(answer.finished.items())]
    return _envelope(answer, "chat.completion", choices) | _usage(answer)


def chunk(answer: Answer, choice: Choice, *, is_first: bool) -> Json:
    told = _choice(answer, choice, "delta")
    if "delta" in told and not is_first:
        # Clients join the deltas' strings.
        del told["delta"]["role"]
    return _envelope(answer, "chat.completion.chunk", [told])


def usage_chunk(answer: Answer) -> Json:
    return _envelope(answer, "chat.completion.chunk", []) | _usage(answer)
