"""An idea from the chat model, held to the same checks as the person's, and a few more."""

from pathlib import Path
from typing import Any

from carl.agent.hypotheses import predictions
from carl.agent.rules.consulting import consult, texts, unusable
from carl.llm.types import Model, Tool
from carl.runtime.validation import keys
from carl.train.proposals.advice import Idea
from carl.train.proposals.experiment import Start
from carl.train.schema import Config
from carl_core.files import to_json
from carl_core.redaction import excerpt

SYSTEM = """\
You design one experiment in post-training a language model. Change as few keys of the config as \
will test the idea, and predict the result honestly. Never change how the model is evaluated."""
FORM = Tool(
    "propose",
    "Propose the experiment.",
    {
        "type": "object",
        "properties": {
            "statement": {"type": "string", "description": "The hypothesis, in one sentence."},
            "set": {
                "type": "array",
                "items": {"type": "string"},
                "description": "Changes, such as training.learning_rate=1e-4.",
            },
            "predict": {"type": "string", "description": f"One of {predictions.FORMS}."},
            "reason": {"type": "string", "description": "Why, in a sentence or two."},
        },
        "required": ["statement", "set", "predict", "reason"],
    },
)


def by_model(model: Model, start: Start, given: Idea, facts: dict[str, Any] | None) -> Idea:
    """What the person gave stands. The model fills in the rest."""

    def accept(answer: dict[str, Any]) -> Idea:
        assignments = given.assignments or texts(answer, "set")
        if not given.assignments and (overreach := start.overreach(assignments)):
            raise unusable(overreach)
        start.changed(assignments)
        said = str(answer.get("predict") or "")
        prediction = given.prediction or predictions.parse(said, start.settled.scorer, "model")
        statement, reason = (_short(answer.get(key)) for key in ("statement", "reason"))
        if not (given.statement or (statement and reason)):
            raise unusable("Give a statement and a reason.")
        return Idea(given.statement or statement, assignments, reason or None, prediction)

    return consult(model, "hypothesis", SYSTEM, _question(start, given, facts), FORM, accept)


def _short(value: object) -> str:
    return excerpt(" ".join(value.split()), 500) if isinstance(value, str) else ""


def _question(start: Start, given: Idea, facts: dict[str, Any] | None) -> str:
    now = {
        key: excerpt(value, 500) if isinstance(value, str) else value
        for key, value in start.settled.keys.items()
    }
    paths = (it for it in keys(Config) if it[0] in ("model", "preprocessing", "training"))
    unset = {".".join(it) for it in paths if len(it) == 2} - now.keys()
    parts = {
        "The config": to_json(now),
        "Other keys": ", ".join(sorted(unset)),
        "The scorer": f"{Path(start.settled.scorer).name}. A positive gain is always good.",
        "The last run": facts and to_json(facts),
        "The person's idea": given.statement or "none; propose what to try next, from the run",
        "The person's changes": ", ".join(given.assignments),
    }
    return "\n\n".join(f"{name}: {text}" for name, text in parts.items() if text)
