"""`carl infer`: one answer, token by token, in the format that the model was taught."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from carl.data.encoding import Encoder
from carl.data.rows import BadRow, Row
from carl.engine.types import Completion, Sampling, Tokens
from carl.evals.evaluate import trace_of
from carl.runtime import deployments, gate, uses
from carl.runtime.access.places import project_of
from carl.runtime.deployments import edits
from carl.runtime.deployments.table import Deployment
from carl.runtime.extras import require_extra
from carl.runtime.models import ModelSource, as_it_began, find_model
from carl.runtime.operation import About, Context, Device, Event, Use, operation
from carl.runtime.settings import setting
from carl_core.coherence import phi_of, trace
from carl_core.errors import InputError
from carl_core.hashing import hash_value
from carl_core.steps import Coherence

if TYPE_CHECKING:
    from carl.engine.chat import Chat


def _coherence(result: dict[str, Any]) -> Coherence | None:
    if (tokens := result.get("tokens")) is None:
        return None
    found = trace([each["phi"] for each in tokens], [each["probability"] for each in tokens])
    return Coherence(
        found.phi,
        found.kuramoto_r,
        probe="completion",
        output_digest=hash_value(result["completion"]),
    )


def _effects(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    if given["propose_hypothesis"]:
        if given["prompt"] is not None:
            hint = 'To test an idea of your own: carl hypothesize "the idea" --run RUN.'
            raise InputError("carl.usage.invalid", "--propose-hypothesis takes no prompt.", hint)
        # `hypothesize` goes through the gate itself.
        return
    if given["provider"] is not None or given["max_budget_usd"] is not None:
        message = "--provider and --max-budget-usd go only with --propose-hypothesis."
        raise InputError("carl.usage.invalid", message, "To ask a chat model, use carl ask.")
    if missing := [name for name in ("model", "prompt") if given[name] is None]:
        message = f"'infer' needs a {' and a '.join(missing)}."
        raise InputError("carl.usage.invalid", message, 'Try carl infer last "a question".')
    yield from uses.of_model(context, given["model"])


def _chat_cap(given: Mapping[str, Any]) -> str | None:
    return "max_budget_usd" if given.get("propose_hypothesis") else None


@operation(_effects, coherence=_coherence, chat_cap=_chat_cap)
def infer(
    context: Context,
    model: Annotated[
        str | None,
        About("A run, the folder of an adapter or a model, or a Hub id.", positional=True),
    ] = None,
    prompt: Annotated[
        str | None, About("What to ask. `-` reads it from stdin.", positional=True, piped=True)
    ] = None,
    phi: Annotated[bool, About("Colour each token by how sure the model was.")] = False,
    before: Annotated[bool, About("Ask the model that the run started from.")] = False,
    system_prompt: Annotated[
        str | None,
        About("By default, the deployed one or the run's. '' adds none.", metavar="TEXT"),
    ] = None,
    raw: Annotated[bool, About("Continue the text as a document, with no chat format.")] = False,
    max_new_tokens: Annotated[int, About("The longest reply.", metavar="N")] = 512,
    temperature: Annotated[float, About("0 always takes the likeliest token.")] = 0,
    seed: Annotated[int, About("For a temperature above 0.")] = 0,
    device: Device = None,
    propose_hypothesis: Annotated[
        bool, About("Ask nothing: read the run (by default the last), and propose the next.")
    ] = False,
    provider: Annotated[str | None, About("Who proposes it.", metavar="PROVIDER")] = None,
    max_budget_usd: Annotated[
        str | None, About("The most that the proposal may cost.", metavar="DOLLARS")
    ] = None,
) -> dict[str, Any]:
    if propose_hypothesis:
        run = "last" if model is None else model
        given = {"run": run, "provider": provider, "max_budget_usd": max_budget_usd}
        proposal: dict[str, Any] = gate.run("hypothesize", given, context)
        return proposal
    assert model is not None and prompt is not None
    source = find_model(context.cwd, model, context.warn_of)
    for wrong, message, hint in (
        (not prompt.strip(), "The prompt is empty.", 'Try carl infer last "a question".'),
        (max_new_tokens < 1, "--max-new-tokens must be at least 1.", "Try 256."),
        (not 0 <= temperature < math.inf, "--temperature must be 0 or more.", "Try 0.7."),
    ):
        if wrong:
            raise InputError("carl.usage.invalid", message, hint)
    require_extra("train")
    from carl.engine.opening import open_chat, open_policy, resolved

    source = resolved(as_it_began(source) if before else source)
    chat = open_chat(source)
    deployed = None
    if system_prompt is None and not (before or raw or source.documents):
        deployed = _deployed(context, source)
        system_prompt = deployed.text if deployed else None
    system_prompt = source.system_prompt if system_prompt is None else system_prompt
    asked = _tokens(Encoder(chat, system_prompt), prompt, raw=raw or source.documents)
    policy = open_policy(source, chat, setting("device", context.cwd, device))
    stream = _Stream(chat, policy.vocabulary, context)
    sampling = Sampling(max_new_tokens, temperature, seed)
    (completion,) = policy.sample([asked], sampling, lambda found: stream.take(found[0]))
    stream.take(completion, final=True)
    measured = trace_of(completion, policy.vocabulary)
    return {
        "model": source.name,
        "completion": chat.text(completion.tokens),
        "stopped": completion.stopped,
        "phi": measured.phi,
        "discontinuity": measured.discontinuity,
        "tokens": stream.tokens,
    } | ({"evolution": deployed.evolution} if deployed else {})


def _deployed(context: Context, source: ModelSource) -> Deployment | None:
    if found := deployments.for_model(project_of(context), source):
        message = f"Using the system prompt that evolution {found.evolution} deployed."
        context.emit(Event("info", message))
        if notice := edits.notice_of(found):
            context.warn_of(notice)
    return found


def _tokens(encoder: Encoder, prompt: str, *, raw: bool) -> Tokens:
    chat = encoder.chat
    try:
        prompt.encode()
        if raw:
            tokens = chat.opening(prompt)
        else:
            tokens = encoder.prompt(Row(0, [{"role": "user", "content": prompt}]))
    except (BadRow, UnicodeError) as fault:
        raise InputError(
            "carl.usage.invalid",
            f"The model can't be given {fault}."
            if isinstance(fault, BadRow)
            else "Not UTF-8 text.",
            "Check the prompt, or try --system-prompt ''.",
        ) from fault
    if len(tokens) >= chat.context:
        raise InputError(
            "carl.usage.invalid",
            f"The prompt is {len(tokens)} tokens, and the model takes fewer than {chat.context}.",
            "Shorten it.",
        )
    return tokens


class _Stream:
    """Emits each token once its text is whole. Together they spell the completion."""

    def __init__(self, chat: "Chat", vocabulary: int, context: Context) -> None:
        self._chat, self._vocabulary, self._context = chat, vocabulary, context
        self._said = self._sent = 0
        self.tokens: list[dict[str, Any]] = []

    def take(self, completion: Completion, *, final: bool = False) -> None:
        text = self._chat.text(completion.tokens)
        # A character may be split over several tokens.
        if text.endswith("\N{REPLACEMENT CHARACTER}") and not final:
            return
        for at in range(len(self.tokens), len(completion.tokens)):
            token = {
                "text": text[self._said :] if at == len(completion.tokens) - 1 else "",
                "phi": phi_of(completion.entropies[at], self._vocabulary),
                "probability": math.exp(completion.logprobs[at]),
            }
            self.tokens.append(token)
        fresh = self.tokens[self._sent :]
        self._said, self._sent = len(text), len(self.tokens)
        if piece := "".join(token["text"] for token in fresh):
            self._context.emit(Event("token", piece, {"phi": min(t["phi"] for t in fresh)}))
