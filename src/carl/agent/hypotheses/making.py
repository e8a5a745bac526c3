"""From a statement or a run to an idea, and from an idea to its file."""

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from carl.agent.chatting import budget
from carl.agent.hypotheses import judging, predictions, statements, writing
from carl.agent.hypotheses.proposing import by_model
from carl.agent.rules import consulting
from carl.llm import choosing, costs
from carl.llm.types import Charge
from carl.runtime.access.places import project_of
from carl.runtime.operation import Context, Event, Use
from carl.train.keys import changes, written
from carl.train.needs import data_uses
from carl.train.proposals import earlier
from carl.train.proposals.advice import Idea
from carl.train.proposals.experiment import Start
from carl.train.proposals.facts import facts_of
from carl.train.schema import Hypothesis
from carl_core.errors import CarlError, InputError, as_carl_error
from carl_core.paths import real
from carl_core.redaction import mask, mask_all

Arguments = Mapping[str, Any]


def uses(context: Context, arguments: Arguments) -> Iterator[Use]:
    start = Start.of(context, arguments)
    if start.file:
        yield Use("read", start.run.path if start.run else start.file)
    yield from data_uses(start.load())
    yield from data_uses(start.load(arguments["settings"]))
    yield Use("write", _output(context, arguments) or project_of(context) / writing.FOLDER)
    if not (arguments["settings"] and arguments["predict"] is not None):
        yield from consulting.uses(context, arguments["provider"])


def _output(context: Context, arguments: Arguments) -> Path | None:
    given = arguments["output"]
    return None if given is None else real(context.cwd / Path(given).expanduser())


def make(context: Context, arguments: Arguments) -> dict[str, Any]:
    start, charges = Start.of(context, arguments), list[dict[str, Any]]()
    if output := _output(context, arguments):
        # Before a model is paid.
        writing.refuse_to_replace(output, force=arguments["force"])
    facts = None
    if start.run and (not arguments["statement"] or start.run.read()["gate"]):
        facts = facts_of(start.run) | {"prediction": judging.judge(start.run, context)}
    try:
        idea = _idea(start, arguments, facts, charges)
        result = _write(start, idea, output, force=arguments["force"])
    except (CarlError, KeyboardInterrupt) as cause:
        error = as_carl_error(cause)
        error.context |= {"cost": costs.summary(charges)} if charges else {}
        if error is cause:
            raise
        raise error from cause
    return result | {"facts": facts, "cost": costs.summary(charges)}


def _idea(
    start: Start, arguments: Arguments, facts: dict[str, Any] | None, charges: list[dict[str, Any]]
) -> Idea:
    def keep(charge: Charge) -> None:
        dollars = None if charge.dollars is None else f"{charge.dollars:f}"
        charges.append(asdict(charge) | {"dollars": dollars})

    context, scorer = start.context, start.settled.scorer
    statement, who = " ".join((arguments["statement"] or "").split()), context.principal.kind
    if assignments := arguments["settings"]:
        start.changed(assignments)
    if arguments["predict"] is not None:
        prediction = predictions.parse(arguments["predict"], scorer, who)
        given = Idea(statement, assignments, None, prediction)
    else:
        given = Idea(statement, assignments, None, statements.prediction(statement, scorer, who))
    unclear = statements.unclear("CARL finds no prediction there, and won't make one up.")
    if statement and not assignments:
        try:
            given = replace(given, assignments=statements.assignments(statement, start.settled))
        except InputError as error:
            unclear = error
    if given.assignments and given.prediction:
        return given
    if choice := consulting.chosen(context, arguments["provider"]):
        if given.assignments:
            # No answer could mend a fault in these.
            start.changed(given.assignments)
        cap = budget(context, arguments["max_budget_usd"])
        context.emit(Event("activity", "Asking the chat model"))
        try:
            model = choosing.connect(context, choice, cap=cap, on=keep)
            return by_model(model, start, given, facts)
        except CarlError as error:
            if statement or error.code != "carl.llm.bad_proposal":
                raise
            context.warn_of(CarlError(error.code, error.message, "CARL's rules propose instead."))
    if facts and not statement:
        return _by_rules(start, facts)
    raise unclear


def _by_rules(start: Start, facts: dict[str, Any]) -> Idea:
    assert start.run
    history = earlier.History.beside(start.run, start.context)
    if idea := next(earlier.untried(start, facts, history), None):
        return idea
    raise CarlError(
        "carl.hypothesis.exhausted",
        f"What CARL's rules suggest after run {start.run.id} has all been tried.",
        'Start from the best of those runs, or state your own: carl hypothesize "…".',
    )


def _write(start: Start, idea: Idea, output: Path | None, *, force: bool) -> dict[str, Any]:
    assert idea.prediction
    context, after = start.context, start.changed(idea.assignments)
    moved, config = changes(start.settled.keys, after.keys), after.config
    config.hypothesis = Hypothesis(
        statement=_storable(idea.statement),
        metric=idea.prediction.metric,
        predicted=idea.prediction.value,
        predicted_by=idea.prediction.by,
        was={each["key"]: written(each["from"]) for each in moved},
    )
    if idea.reason:
        config.hypothesis.reason = _storable(idea.reason)
    name, project = writing.slug(config.hypothesis.statement), project_of(context)
    if all(each.partition("=")[0] != "name" for each in idea.assignments):
        config.name = name
    folder = output.parent if output else real(project / writing.FOLDER)
    text = writing.text_of(config, folder, project)
    file = output or writing.unused_name(folder, name, text)
    context.require(Use("write", file))
    writing.write(file, text, force=force)
    if not after.test_set:
        message = "This config has no test rows, so the prediction can't be checked."
        context.warn_of(CarlError("carl.hypothesis.no_test", message, "Set data.eval."))
    shown = os.path.relpath(file, context.cwd) if file.is_relative_to(project) else str(file)
    return {
        "config": str(file),
        "hypothesis": config.hypothesis.model_dump(),
        "scorer": after.scorer,
        "changes": mask_all(moved),
        "command": shlex.join(["carl", "train", "--config", shown]),
    }


def _storable(text: str) -> str:
    return mask(text).encode(errors="replace").decode()
