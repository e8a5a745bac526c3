"""The two sides of a gate: their scores, and what their runs know beside them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from carl.data.sources import reading
from carl.evals import stored_scores
from carl.evals.stored_scores import Side
from carl.runtime import gate, uses
from carl.runtime.models import ModelSource, find_model, names_a_run
from carl.runtime.operation import Context, Use
from carl.runtime.runs import BASELINE, CANDIDATE, EVALUATION, RECORD, Run
from carl_core.errors import InputError
from carl_core.files import read_lines

SCORE_FILES = (".jsonl", ".json", ".csv", ".tsv")


@dataclass(frozen=True)
class Entrant:
    side: Side
    run: Run | None = None
    """The one that holds the scores."""
    file: str = CANDIDATE
    trained: Run | None = None
    """The one that made the model, if this is the model that it ended with."""
    fresh: bool = False
    """The gate scored it just now."""

    def record(self) -> dict[str, Any]:
        return self.run.read() if self.run else {}

    def profile(self) -> dict[str, Any] | None:
        """Of its replies, as `evals.gate.profile` gives it."""
        record = self.record()
        if stored := record.get("gate"):
            return dict(stored["before" if self.file == BASELINE else "after"])
        return record.get("evaluation")

    def lines(self) -> dict[str, dict[str, Any]]:
        found = read_lines(self.run.path / self.file)[0] if self.run else []
        return {line["id"]: line for line in found}


def needed(context: Context, references: list[str], *, of_models: bool) -> Iterator[Use]:
    """What scoring a model needs, `eval.run` declares when it is called."""
    for reference in references:
        if of_models and _is_a_model(reference, context):
            yield from uses.of_model(context, reference)
            continue
        found = stored_scores.find(reference, context)
        yield from reading(str(found.path if isinstance(found, Run) else found))
        if isinstance(found, Path) and (holder := _holder(found)):
            yield Use("read", holder.path)


def stored(baseline: str, candidate: str | None, context: Context) -> tuple[Entrant, Entrant]:
    for reference in filter(None, (baseline, candidate)):
        found = stored_scores.find(reference, context)
        if isinstance(found, Path) and found.is_dir():
            raise InputError(
                "carl.usage.invalid",
                f"{reference} is a folder that holds no run, so it has no scores.",
                "To score a model or an adapter, pass --data FILE.",
            )
    before, after = stored_scores.read_sides(baseline, candidate, context)
    first = _entrant(before, baseline, context)
    if candidate is None:
        return replace(first, file=BASELINE, trained=None), replace(first, side=after)
    return first, _entrant(after, candidate, context)


def scored(
    baseline: str, candidate: str | None, settings: Mapping[str, Any], context: Context
) -> tuple[Entrant, Entrant]:
    """Each side that is a model is put through `eval.run`, with `settings` as its arguments."""
    references = [baseline, candidate or baseline]
    models = [_model(each, context) for each in references]
    if not any(models) or not (candidate or (models[0] and models[0].run)):
        raise InputError(
            "carl.usage.invalid",
            "--data needs a training run, or a baseline and a candidate of which one is a model.",
            "Try `carl eval gate BASELINE ADAPTER --data FILE`. Stored scores need no --data.",
        )
    # Read first, so that a bad file is found before a model is loaded.
    sides = {at: _read(references[at], context) for at in (0, 1) if not models[at]}
    like = next((each.run.id for each in reversed(models) if each and each.run), None)
    for at in (1, 0):
        if not (model := models[at]):
            continue
        arguments = {**settings, "model": references[at], "before": at == 0 and not candidate}
        if like and not model.run:
            # It gets that run's system prompt and columns, and none of the rows that it saw.
            arguments["like"] = like
        if (other := sides.get(1 - at)) and other.run:
            # Rows may choose a scorer and a length. Both models get the same.
            chosen, keys = other.run.config()["eval"], ["max_new_tokens"]
            keys += ["scorer", "pattern"] * (not (settings["scorer"] or settings["pattern"]))
            arguments |= {key: chosen[key] for key in keys if settings[key] is None}
        made = gate.run("eval.run", {k: v for k, v in arguments.items() if v is not None}, context)
        entrant = _read(made["run_dir"], context)
        name = model.name + " (before training)" * arguments["before"]
        trained = None if arguments["before"] else model.run
        sides[at] = Entrant(replace(entrant.side, name=name), entrant.run, CANDIDATE, trained, True)
    return sides[0], sides[1]


def _model(reference: str, context: Context) -> ModelSource | None:
    is_model = _is_a_model(reference, context)
    return find_model(context.cwd, reference, context.warn_of) if is_model else None


def _is_a_model(reference: str, context: Context) -> bool:
    if reference == "last":
        return True
    found = stored_scores.find(reference, context)
    if isinstance(found, Run):
        return bool(found.read()["method"] != EVALUATION)
    return not (found.is_file() or found.suffix in SCORE_FILES or names_a_run(reference))


def _read(reference: str, context: Context) -> Entrant:
    return _entrant(stored_scores.read_sides(reference, reference, context)[1], reference, context)


def _entrant(side: Side, reference: str, context: Context) -> Entrant:
    found = stored_scores.find(reference, context)
    run, file = (found, CANDIDATE) if isinstance(found, Run) else (_holder(found), found.name)
    if run is None:
        return Entrant(side)
    made_it = file == CANDIDATE and run.read()["method"] != EVALUATION
    return Entrant(side, run, file, run if made_it else None)


def _holder(file: Path) -> Run | None:
    held = file.name in (BASELINE, CANDIDATE) and (file.parent / RECORD).is_file()
    return Run(file.parent) if held else None
