"""An evaluation with no training. It is a run too, so that it can be shown and compared."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import yaml

from carl.data.dataset import Dataset, load_dataset
from carl.data.doubts import DOUBTFUL
from carl.data.encoding import Encoder
from carl.data.rows import BadRow, Row
from carl.evals import lineage, measures
from carl.evals.evaluate import Result, mean_score
from carl.evals.exam import Exam, describe_rows, rows_hash
from carl.evals.gate import why_unscored
from carl.evals.judging import marks
from carl.evals.making import Means
from carl.evals.profiles import cut_off_warning, profile
from carl.evals.scorers import CALCULATOR, CODE, JUDGE
from carl.evals.user_scorer import split_reference
from carl.runtime import registry
from carl.runtime.extras import require_extra
from carl.runtime.governor import noting
from carl.runtime.journal import Journal
from carl.runtime.models import ModelSource, ancestry
from carl.runtime.operation import Context, Event
from carl.runtime.runs import BASELINE, CANDIDATE, CONFIG, EVALUATION, FORMAT, SURFACE, Run, now
from carl_core import __version__
from carl_core.comparison import estimate_mean
from carl_core.errors import CarlError, InputError, Interrupted
from carl_core.files import read_lines, write_json, write_lines, write_text

if TYPE_CHECKING:
    from carl.evals.judging.settings import Judge

Columns = Mapping[str, str | None]


@dataclass(frozen=True)
class Request:
    source: ModelSource
    like: Run | None
    """The run whose settings stand in for those that weren't given."""
    data: str | None
    columns: Columns | None
    scorer: str | None
    pattern: str | None
    system_prompt: str | None
    max_new_tokens: int | None
    own_rows: bool = False
    """Of `data`, only the rows that `like` was tested on."""
    judge: "Judge | None" = None
    trained_by: tuple[Run, ...] = ()
    """Runs that the model descends from, though its folder doesn't tell."""

    def completed(self) -> "Request":
        if self.like is None:
            told = self.source.system_prompt if self.system_prompt is None else self.system_prompt
            return replace(self, system_prompt=told)
        config, given = self.like.config(), self
        if given.system_prompt is None:
            # The run's own rows already hold any that came from its data.
            from_data = self.like.surface().get("system_prompt") if self.data else None
            usual = config["preprocessing"]["system_prompt"] or from_data
            given = replace(given, system_prompt=usual)
        if self.data is not None:
            # Other rows may be of another kind, so they choose their own scorer, if rows can.
            own = config["eval"]["scorer"]
            if self.scorer is not None or not (own in (JUDGE, CODE) or _plays(self.like, own)):
                return given
            limit = self.max_new_tokens or config["eval"]["max_new_tokens"]
            return replace(
                given, scorer=own, pattern=config["eval"]["pattern"], max_new_tokens=limit
            )
        if not (tested := self.like.surface()["data"].get("test")):
            raise InputError(
                "carl.usage.invalid", f"Run {self.like.id} has no test rows.", "Pass --data FILE."
            )
        settings = config["eval"]
        if self.scorer is None or self.scorer == settings["scorer"] == JUDGE:
            pattern = self.pattern or settings["pattern"]
            limit = self.max_new_tokens or settings["max_new_tokens"]
            given = replace(given, scorer=settings["scorer"], pattern=pattern, max_new_tokens=limit)
        return replace(given, data=tested["path"], own_rows=True)


def _plays(run: Run, scorer: str | None) -> bool:
    """Whether its scorer is an environment, without running the user's file to see."""
    if not split_reference(scorer or ""):
        return scorer == CALCULATOR
    return any(line.get("transcript") for line in _scores_of(run))


def _scores_of(run: Run) -> list[dict[str, Any]]:
    return read_lines(run.path / BASELINE)[0] or read_lines(run.path / CANDIDATE)[0]


def evaluate(request: Request, device: str, context: Context) -> dict[str, Any]:
    context.emit(Event("activity", "Reading the data"))
    dataset, columns = _rows(request, context)
    if request.own_rows and request.like:
        dataset = _tested_by(request.like, dataset)
    dataset, doubts = _unseen(request, dataset, context)
    doubts += [(DOUBTFUL, doubt) for doubt in dataset.doubts]
    if not (scorer := request.scorer or measures.scorer_for(dataset.rows)):
        raise InputError(
            "carl.data.columns",
            f"The rows of {dataset.name} have no answers to score against.",
            "Name them with --columns answer=COLUMN, or pass --scorer: code for rows that have "
            "tests, or file.py:function.",
        )
    require_extra("train")
    from carl.engine.opening import open_chat, open_policy, resolved
    from carl.evals.judging import concluding

    began, source = time.monotonic(), resolved(request.source)
    encoder = Encoder(open_chat(source), request.system_prompt)
    means = Means(context, request.pattern, request.judge)
    exam = Exam.of(dataset, encoder, scorer, means, request.max_new_tokens)
    exam = exam.fitted("eval", context.poll)
    if exam.dataset.dropped:
        doubts.append(("carl.data.dropped", f"Left out: {exam.dataset.describe_drops()}."))
    if doubt := exam.doubt():
        doubts.append(("carl.eval.gold_fails", doubt))
    context.emit(Event("activity", f"Loading {source.name}"))
    policy = open_policy(source, encoder.chat, device)
    request = replace(request, source=source, scorer=scorer, columns=columns)
    journal = Journal(_create(request, exam, policy.describe(), context), context)
    noting.note(journal, device)
    for note in dataset.notes:
        journal.say("info", note)
    for code, message in doubts:
        journal.warn(code, message)

    def poll() -> None:
        if journal.stop_requested():
            raise Interrupted

    def report(done: int) -> None:
        journal.say("activity", f"Evaluating {source.name}: {done}/{len(exam.rows)} rows")

    policy.poll = poll
    with journal.recording_failure():
        results = exam.evaluator(policy)(exam.rows, report)
        write_lines(journal.run.path / CANDIDATE, map(asdict, results))
        summary = _summary(exam, results, journal) | concluding.of_evaluation(
            exam, results, journal
        )
        seconds = time.monotonic() - began
        journal.run.update(
            status="completed", evaluation=summary, seconds=seconds, finished_at=now()
        )
    return journal.run.read() | summary


def _rows(request: Request, context: Context) -> tuple[Dataset, Columns]:
    """The rows, and the columns that were named to read them."""
    assert request.data
    source, like = request.data, request.like

    def load(columns: Columns) -> tuple[Dataset, Columns]:
        return load_dataset(source, columns, context.poll).without_duplicates(), columns

    if request.columns is not None or like is None:
        unwanted = {"system": None} if request.system_prompt else {}
        return load({**unwanted, **(request.columns or {})})
    theirs = like.named_columns("test")
    try:
        return load(theirs)
    except InputError as error:
        if request.own_rows:
            error.hint = f"Run {like.id} was tested on these rows. If they have moved, pass --data."
        if request.own_rows or error.code != "carl.data.columns" or not any(theirs.values()):
            raise
    # The run's own column names don't fit this file.
    return load({part: None for part, name in theirs.items() if name is None})


def tested_rows(run: Run, context: Context) -> Dataset:
    source = run.surface()["data"]["test"]["path"]
    dataset = load_dataset(source, run.named_columns("test"), context.poll)
    return _tested_by(run, dataset.without_duplicates())


def _tested_by(run: Run, dataset: Dataset) -> Dataset:
    ids = {line["id"] for line in _scores_of(run)}
    found = replace(dataset, rows=[row for row in dataset.rows if row.id in ids], dropped=[])
    if rows_hash(found) != run.surface()["data"]["test"]["rows_hash"]:
        raise InputError(
            "carl.data.changed",
            f"{dataset.source} no longer holds the rows that run {run.id} was tested on.",
            "Put it back as it was, or pass --data to score other rows.",
        )
    return found


def _unseen(
    request: Request, dataset: Dataset, context: Context
) -> tuple[Dataset, list[tuple[str, str]]]:
    """Without the prompts that were trained on, which would flatter the model. And warnings."""
    source, like = request.source, request.like
    runs = [*ancestry(context.cwd, source.adapter, source.base), *request.trained_by]
    if request.own_rows:
        # These must stay the rows that the run was tested on, or the two couldn't be compared.
        seen = lineage.seen_by([run for run in runs if run != like], context.poll)
        return dataset, list(seen.cautions(dataset.rows))
    # So that a model scored `--like` a run gets the same rows as the run does.
    runs += ancestry(context.cwd, str(like.path / "adapter")) if like else []
    seen = lineage.seen_by(dict.fromkeys(runs), context.poll)

    def check(row: Row) -> None:
        if row.prompt_key in seen.keys:
            raise BadRow("a prompt that is also in the run's training data")

    if not (dataset := dataset.keeping(check)).rows:
        raise InputError(
            "carl.data.too_few_rows",
            f"The model was trained on every prompt in {dataset.name}.",
            "Give rows that it hasn't seen; with no --data, a run's own test rows are used.",
        )
    return dataset, list(seen.cautions(dataset.rows))


def _create(request: Request, exam: Exam, engine: dict[str, Any], context: Context) -> Run:
    source, dataset = request.source, exam.dataset
    config: dict[str, dict[str, Any]] = {
        "model": {
            "base": source.base,
            "revision": source.revision,
            "adapter": source.adapter,
            "dtype": source.dtype,
            "quantize": source.quantize,
        },
        "data": {"eval": dataset.source, "columns": dict(request.columns or {})},
        "preprocessing": {"system_prompt": request.system_prompt or None},
        "eval": {
            "scorer": request.scorer,
            "pattern": request.pattern,
            "max_new_tokens": exam.max_new_tokens,
        },
    }
    if request.judge:
        config["eval"]["judge"] = request.judge.model_dump(mode="json")
    tested = describe_rows(dataset)
    like = request.like if request.own_rows else None
    if like and (ids := like.surface()["data"]["test"].get("ids")):
        # These are not all of the file's rows, and the record must say who chose them.
        config["data"]["eval_ids"], tested["ids"] = ids["path"], ids
    surface = {
        "format": FORMAT,
        "data": {"test": tested},
        "packages": {"carl-workbench": __version__},
        "engine": engine,
    }

    def fill(run: Run) -> None:
        write_text(run.path / CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        write_json(run.path / SURFACE, surface)

    return registry.create(
        context.cwd,
        fill,
        name=dataset.name,
        model=source.name,
        method=EVALUATION,
        total_steps=0,
        evaluation=None,
    )


def _summary(exam: Exam, results: list[Result], journal: Journal) -> dict[str, Any]:
    if mean_score(results) is None:
        raise CarlError(
            "carl.eval.no_scores",
            f"No row got a score ({why_unscored(results)}).",
            "Check the scorer.",
        )
    scores = [result.score for result in results if result.score is not None]
    mean, low, high = estimate_mean(scores)
    seen = profile(results)
    if message := cut_off_warning({"": seen}, exam.scorer_name, exam.max_new_tokens):
        journal.warn("carl.eval.cut_off", f"{message} Try a higher --max-new-tokens.")
    return {
        "n": len(results),
        "mean": mean,
        "low": low,
        "high": high,
        "scorer": exam.scorer_name,
        "higher_is_better": exam.higher_is_better,
        "pass_fail": set(scores) <= {0, 1},
        **seen,
        **marks.counted(exam.dataset, journal.run),
    }
