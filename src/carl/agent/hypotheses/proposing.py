"""An idea from the chat model, held to the same checks as the person's, and a few more."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from carl.agent.hypotheses import predictions
from carl.agent.hypotheses.advice import Idea
from carl.agent.hypotheses.experiment import Start
from carl.agent.rules.consulting import consult, texts, unusable
from carl.data.sources import is_remote, split_selector
from carl.evals.user_scorer import split_reference
from carl.llm.types import Model, Tool
from carl.runtime.access.places import Places, project_of
from carl.runtime.validation import keys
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
        if not given.assignments:
            _keep_within_bounds(start, assignments)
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


def _keep_within_bounds(start: Start, assignments: Sequence[str]) -> None:
    before, after = start.settled.config, start.load(assignments)
    if any(map(split_reference, {*after.scorer_names()} - {*before.scorer_names()})):
        raise unusable("You may not add a Python reward or scorer.")
    places = Places(project_of(start.context))
    for source in {*after.sources()} - {*before.sources()}:
        if not is_remote(source) and places.of(split_selector(source)[0]) != "project":
            raise unusable("You may name only ordinary files inside the project.")
