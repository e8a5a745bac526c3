"""Scoring a run's model, and the one that it began from, on dev rows. Each is done once."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from carl.data.doubts import DOUBTFUL
from carl.data.encoding import Encoder
from carl.data.readers import Files
from carl.data.sources import reading
from carl.evals.evaluate import Result, mean_score
from carl.evals.exam import Exam
from carl.evals.gate import why_unscored
from carl.evals.judging.panel import Panel
from carl.evals.judging.settings import Judge
from carl.evals.lineage import HELD_OUT
from carl.evals.making import Means, scorer_uses
from carl.evals.scorers import JUDGE
from carl.evals.user_scorer import split_reference
from carl.research.failures import again, dev, known, store
from carl.research.failures.answers import labels_of
from carl.research.failures.intake import Target
from carl.research.failures.known import Known
from carl.research.failures.store import Scored
from carl.runtime import uses
from carl.runtime.models import ModelSource, as_it_began, trained_by
from carl.runtime.operation import Context, Event, Use
from carl.runtime.runs import Run
from carl_core.errors import CarlError, InputError
from carl_core.hashing import hash_file, hash_value

LARGE = 1_000_000
"""Parameters. Below this, collecting a model costs more than it frees."""


@dataclass(frozen=True)
class Request:
    run: Run
    data: str | None
    """None for the dev rows that the run held out."""
    columns: dev.Columns | None
    with_start: bool

    @classmethod
    def of(
        cls, run: Run, data: str | None, columns: dev.Columns | None, with_start: bool, cwd: Path
    ) -> "Request":
        if data is None and columns is not None:
            raise InputError("carl.usage.invalid", "--columns are those of --data.", "Pass both.")
        if data is None and "dev" not in run.surface()["data"]:
            # A run that didn't validate never read the file that it names.
            if not (data := run.config()["data"]["dev"]):
                raise again.no_dev_rows(run, cwd)
            columns = run.config()["data"].get("eval_columns")
        return cls(run, data, columns, with_start)

    @property
    def judge(self) -> Judge | None:
        settings = self.run.config()["eval"]
        return Judge.model_validate(settings["judge"]) if settings["scorer"] == JUDGE else None

    @property
    def scorer_file(self) -> Path | None:
        name = judge.sentinel if (judge := self.judge) else self.run.config()["eval"]["scorer"]
        reference = split_reference(name or "")
        return reference[0] if reference else None

    def path(self) -> Path:
        """Where its scores are kept, which follows from all that decides them."""
        code = self.scorer_file
        facts = [self.data and Files(self.data).sha256(), self.columns]
        key = hash_value([*facts, hash_file(code) if code and code.is_file() else None])
        return store.path_of(self.run, key[:16])

    def kept(self) -> Scored | None:
        return store.load(path) if (path := self.path()).exists() else None

    def is_met_by(self, scored: Scored) -> bool:
        return scored.before is not None or not self.with_start

    def uses(self, context: Context) -> Iterator[Use]:
        yield from known.reads(self.run)
        yield from reading(self.data)
        if code := self.scorer_file:
            yield Use("read", code)
        if (kept := self.kept()) and self.is_met_by(kept):
            return
        yield Use("write")
        yield from uses.of_model(context, str(self.run.path))
        for earlier in dev.ancestors(self.run, context):
            yield from known.reads(earlier)
        settings = self.run.config()["eval"]
        yield from scorer_uses(settings["scorer"], Means(context, settings["pattern"], self.judge))


def score(request: Request, device: str, context: Context) -> tuple[Scored, bool]:
    """And whether it was all there already."""
    path, scored = request.path(), request.kept()
    if scored and request.is_met_by(scored):
        return scored, True
    # The files may have changed since the gate was told that nothing need be run.
    for use in request.uses(context):
        context.require(use)
    source = trained_by(request.run)
    rows, exam, warnings = _exam(request, source, context)
    if scored is None or [row.id for row in scored.rows] != [row.id for row in exam.rows]:
        scored = Scored(
            exam.dataset.source,
            request.data is None,
            exam.scorer_name,
            exam.higher_is_better,
            exam.max_new_tokens,
            labels_of([*rows.rows("train"), *exam.rows]),
            Target.of(rows).form(),
            [replace(row, columns={}) for row in exam.rows],
            _results(exam, source, "trained", device, context),
            notes=exam.dataset.notes,
            warnings=warnings,
        )
        store.save(path, scored)
    if request.with_start:
        try:
            scored.before = _results(exam, as_it_began(source), "starting", device, context)
        except InputError as error:
            error.hint = f"{error.hint or ''} Or pass --no-start, to leave the starting model out."
            raise
        store.save(path, scored)
    return scored, False


def _exam(
    request: Request, source: ModelSource, context: Context
) -> tuple[Known, Exam, dev.Warnings]:
    context.emit(Event("activity", "Reading the data"))
    run = request.run
    if request.data is None:
        # The rows that were mixed in gave way to these, so a change to them changes nothing.
        rows = Known.of(run, context.poll, only=("train", *HELD_OUT))
        dataset, system_prompt = rows.sets["dev"], rows.config.preprocessing.system_prompt
    else:
        rows, system_prompt = Known.of(run, context.poll), source.system_prompt
        dataset = dev.further(rows, request.data, request.columns, context)
    dataset, warnings = dev.unseen(dataset, run, context)

    # Only now, so that a mistake in the data is reported without waiting for torch.
    from carl.engine.opening import open_chat

    settings, encoder = rows.config.eval, Encoder(open_chat(source), system_prompt)
    means = Means(context, settings.pattern, settings.judge)
    exam = Exam.of(dataset, encoder, str(settings.scorer), means, settings.max_new_tokens)
    exam = exam.fitted("dev", context.poll)
    warnings += [(DOUBTFUL, doubt) for doubt in dataset.doubts]
    if exam.dataset.dropped:
        warnings.append(("carl.data.dropped", f"Left out: {exam.dataset.describe_drops()}."))
    if doubt := exam.doubt():
        warnings.append(("carl.eval.gold_fails", doubt))
    return rows, exam, warnings


def _results(
    exam: Exam, source: ModelSource, which: str, device: str, context: Context
) -> list[Result]:
    from carl.engine.opening import open_policy

    def report(done: int) -> None:
        message = f"Evaluating the {which} model: {done}/{len(exam.rows)} dev rows"
        context.emit(Event("activity", message))

    context.poll()
    context.emit(Event("activity", f"Loading the {which} model"))
    policy = open_policy(source, exam.encoder.chat, device)
    policy.poll = context.poll
    results = exam.evaluator(policy)(exam.rows, report)
    if isinstance(exam.measure, Panel):
        cost = exam.measure.bench.cost()
        context.emit(Event("info", f"So far, the judges have cost ${cost['dollars']:.4f}."))
    is_large = policy.describe()["parameters"] > LARGE
    del policy
    # The model holds cycles, and the next one needs its memory.
    if is_large:
        gc.collect()
    if which == "trained" and mean_score(results) is None:
        raise CarlError(
            "carl.eval.no_scores",
            f"No dev row got a score ({why_unscored(results)}).",
            "Check the run's scorer.",
        )
    return results
