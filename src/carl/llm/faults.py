"""A provider's complaints, as errors that name the cause and the fix."""

import re
from typing import Any

import httpx2

from carl.llm.backend import NoImages, NoTools
from carl.llm.choosing import Choice
from carl.llm.types import CONTEXT_OVERFLOW
from carl_core.errors import CarlError, InputError
from carl_core.redaction import excerpt
from carl_core.retry import Transient, retry_after

REJECTED = "carl.llm.rejected"
STARTING = {
    "ollama": "Start it with `ollama serve`",
    "llamacpp": "Start it with `llama-server --model FILE --jinja --ctx-size 16384`",
    "vllm": "Start it with `vllm serve MODEL --enable-auto-tool-choice --tool-call-parser NAME`",
}
_OVERFLOW = re.compile(
    r"(?i)prompt is too long|context_length_exceeded|request_too_large|maximum context length"
    r"|exceed\w*[\s_](the )?(available |model's )?context|maximum model length"
)
_NO_TOOLS = re.compile(
    r"(?i)does not support tools|support tool use|enable-auto-tool-choice|tools param requires"
)
_NO_IMAGES = re.compile(
    r"(?i)image[ _](input|url)|multi-?modal|mmproj|content\W* must be a string"
    r"|\bimages?\b.{0,80}(support|invalid|exceed)|(support|process|invalid).{0,80}\bimages?\b"
)
_NO_CREDIT = re.compile(r"(?i)insufficient_quota|credit balance|billing_error")


def explained(choice: Choice, error: Exception) -> CarlError:
    response = getattr(error, "response", None)
    if response is not None and not response.is_success:
        return refused(choice, response)
    if body := getattr(error, "body", None):
        return in_stream(choice, body)
    cause = error if isinstance(error, httpx2.HTTPError) else error.__cause__ or error
    why = excerpt(str(cause), 200) or type(cause).__name__
    if not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        return broken(choice, why)
    start = STARTING.get(choice.provider, "Check the network")
    # A server of one's own that isn't running won't start by itself.
    return (CarlError if choice.is_private else Transient)(
        "carl.llm.unreachable",
        f"Can't reach {choice.provider} at {choice.base_url}: {why}.",
        f"{start}, or correct the base_url setting.",
    )


def refused(choice: Choice, response: httpx2.Response) -> CarlError:
    try:
        body = response.json()
    except ValueError:
        body = response.text
    error = _by_status(choice, response.status_code, body)
    if isinstance(error, Transient):
        error.after = retry_after(response.headers)
        if error.after:
            error.hint = f"It asks for a wait of {error.after:.0f} s."
    return error


def broken(choice: Choice, why: str) -> Transient:
    message = f"The reply from {choice.provider} broke off: {why.rstrip('.')}."
    return Transient("carl.llm.broken", message, "Ask again.")


def unreadable(choice: Choice, why: str) -> CarlError:
    return CarlError(
        "carl.llm.unreadable",
        f"{choice.base_url} doesn't answer as {choice.provider} does: {excerpt(why, 200)}.",
        "Check the provider and base_url settings.",
    )


def in_stream(choice: Choice, body: Any) -> CarlError:
    inner = body.get("error", body) if isinstance(body, dict) else None
    status = inner.get("code") if isinstance(inner, dict) else None
    return _by_status(choice, status if isinstance(status, int) else 500, body)


def _by_status(choice: Choice, status: int, body: Any) -> CarlError:
    whole, name = str(body), choice.provider
    said = f"{name} answered {status}: {_message(body).rstrip('.')}."
    if status in (401, 403):
        key = choice.key
        hint = f"Check {key}: the variable if it is set, else `carl secret set {key} --force`."
        return InputError("carl.llm.bad_key", said, hint)
    if status == 402 or _NO_CREDIT.search(whole):
        return CarlError("carl.llm.no_credit", said, f"Add credit to your account at {name}.")
    if status == 429:
        return Transient("carl.llm.rate_limited", said, "Wait, and ask again.")
    if status == 413 or _OVERFLOW.search(whole):
        return CarlError(CONTEXT_OVERFLOW, said, "Start a new session, or lower context_window.")
    if _NO_TOOLS.search(whole):
        return NoTools("carl.llm.no_tools", said)
    # llama.cpp says so with a 500, and OpenRouter with a 404.
    if status in (400, 404, 415, 422, 500) and _NO_IMAGES.search(_message(body)):
        return NoImages(REJECTED, said, "Try another model, or a new session.")
    if status >= 500 or status in (408, 409):
        return Transient("carl.llm.unavailable", said, "Wait, and ask again.")
    if re.search(r"(?i)\bmodel\b", whole) and (status == 404 or "not a valid model" in whole):
        hint = "Pass --model, or set chat_model, to a name that the provider knows."
        return InputError("carl.llm.unknown_model", said, hint)
    if status < 400 or status in (404, 405):
        return unreadable(choice, f"status {status}")
    return CarlError(REJECTED, said, "Try another model, or a new session.")


def _message(body: Any) -> str:
    while isinstance(body, dict) and (
        inner := body.get("error") or body.get("message") or body.get("detail")
    ):
        body = inner
    return excerpt(" ".join(str(body)[:4000].split()), 400)
