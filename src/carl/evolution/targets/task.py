"""A config's system prompt, scored on its data with its model."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carl.data.encoding import Encoder
from carl.data.rows import BadRow, Row
from carl.evals import gate, lineage, measures, profiles
from carl.evals.environments.environment import Environment
from carl.evals.evaluate import Result
from carl.evals.exam import Exam, describe_rows
from carl.evals.judging import concluding, marks, summary
from carl.evals.judging import purse as judges
from carl.evals.judging.panel import Panel
from carl.evals.making import Means, scorer_uses
from carl.evals.user_scorer import split_reference
from carl.evolution.purse import OUT_OF_MONEY, Purse
from carl.evolution.targets import task_rows
from carl.evolution.targets.target import Example, Examples, Kind, Outcome
from carl.runtime import uses as declared
from carl.runtime.access.places import project_of
from carl.runtime.extras import require_extra
from carl.runtime.models import ModelSource, ancestry, find_model
from carl.runtime.operation import Context, Event, Use
from carl.runtime.project import CONFIG_NAME
from carl.runtime.runs import Run
from carl.runtime.settings import setting
from carl.train.config import load_config
from carl.train.needs import data_uses
from carl.train.schema import Config
from carl.train.verdict import gate_of
from carl_core.errors import CarlError, Refused
from carl_core.hashing import hash_file

if TYPE_CHECKING:
    from carl.engine.policy import Policy

_NOT_KEPT = ("pieces", "phis", "prompt", "transcript")
_GATE_WORDS = {"The trained model is": "The new prompt is", "before training": "before"}


def listed(context: Context) -> list[dict[str, Any]]:
    if not (file := project_of(context) / CONFIG_NAME).is_file():
        return []
    try:
        text = load_config(file, [], context.cwd).preprocessing.system_prompt
    except CarlError as error:
        context.warn_of(error)
        return []
    return [{"key": f"config:{file.name}", "about": "The task's system prompt", "text": text or ""}]


def uses(context: Context, settings: dict[str, Any]) -> Iterator[Use]:
    yield Use("read", file := Path(settings["config"]))
    yield from data_uses(config := load_config(file, [], context.cwd))
    if settings["model"]:
        yield from declared.of_model(
            replace(context, cwd=Path(settings["folder"])), settings["model"]
        )
    source = _source(context, settings, config)
    yield from declared.reading(source.base, source.adapter)
    yield from lineage.reads(ancestry(context.cwd, source.adapter, source.base))
    for name in config.scorer_names():
        yield from scorer_uses(name, Means(context, config.eval.pattern, config.eval.judge))


def _source(context: Context, settings: dict[str, Any], config: Config) -> ModelSource:
    if settings["model"]:
        return find_model(Path(settings["folder"]), settings["model"], context.warn_of)
    model = config.model
    name = model.start_adapter or model.base
    return ModelSource(
        name, model.base, model.revision, model.start_adapter, model.dtype, model.quantize
    )


class Task:
    kind: Kind = "task"
    chunk = 32

    def __init__(
        self, context: Context, settings: dict[str, Any], purse: Purse, folder: Path
    ) -> None:
        self._context, self._settings, self._purse = context, settings, purse
        self._run = Run(folder)
        self.key: str = settings["target"]
        context.emit(Event("activity", "Reading the data"))
        given = load_config(Path(settings["config"]), [], context.cwd)
        source = _source(context, settings, given)
        if source.run:
            # `last` would be another run by the time of a resume.
            settings["model"] = source.run.id
        rows = task_rows.gather(given, source, settings, context)
        self._config, self.cautions, self._whole_test = rows.config, rows.cautions, rows.whole_test
        require_extra("train")
        from carl.engine.opening import open_chat, resolved

        self._source = resolved(source)
        self._chat = open_chat(self._source)
        if not self._source.adapter:
            wanted = self._config.preprocessing.chat_template
            self._chat.choose_template(wanted, lora=False)
        self.current = self._config.preprocessing.system_prompt or ""
        self._exams = self._set_exams(rows)
        test = self._exams["test"]
        self.higher_is_better = test.higher_is_better
        is_own = split_reference(str(self._config.eval.scorer))
        self.tops_at_one = not (is_own or isinstance(test.measure, str))
        self.cautions += [("carl.eval.gold_fails", it) for it in [test.doubt()] if it]
        self._rows = {
            f"{name}:{row.id}": (name, row) for name, it in self._exams.items() for row in it.rows
        }
        self.examples = Examples(*map(self._of, ("train", "dev", "test", "retain")))
        self.about = self._about(test)

    def _set_exams(self, rows: task_rows.Rows) -> dict[str, Exam]:
        settings, encoder = self._config.eval, Encoder(self._chat, self.current)
        means = Means(self._context, settings.pattern, settings.judge)
        scorer, poll = str(settings.scorer), self._context.poll
        fitting = measures.eval_room(scorer, measures.reply_room(rows.sets["train"].rows, encoder))
        room = settings.max_new_tokens or max(fitting, rows.longest_reply or 0)
        test = Exam.of(rows.sets["test"], encoder, scorer, means, room)
        exams = {name: replace(test, dataset=rows.sets[name]) for name in ("train", "dev", "test")}
        if (retain := settings.retain) and (kept := rows.sets.get("retain")):
            own = retain.scorer or measures.scorer_for(kept.rows) or scorer
            theirs = replace(means, pattern=retain.pattern or settings.pattern)
            exams["retain"] = Exam.of(kept, encoder, own, theirs, retain.max_new_tokens)
        return {name: exam.fitted(name, poll) for name, exam in exams.items()}

    def _of(self, wanted: str) -> list[Example]:
        return [
            Example(id, "\n".join(str(turn["content"] or "") for turn in row.prompt), row.gold)
            for id, (name, row) in self._rows.items()
            if name == wanted
        ]

    def _about(self, test: Exam) -> str:
        which = "higher" if test.higher_is_better else "lower"
        model = Path(self._source.base).name
        about = (
            f"This is the system prompt of {model}. Each input is given to it as the user's "
            f"message. Its reply is cut off at {test.max_new_tokens} tokens, and scored by "
            f"`{Path(test.scorer_name).name}`, where {which} is better."
        )
        if isinstance(test.measure, Environment) and not self.current:
            about += f" With no prompt it is told this: {test.measure.system_prompt}"
        return about

    def describe(self) -> dict[str, Any]:
        source, settings, test = self._source, self._config.eval, self._exams["test"]
        weights = [*Path(source.adapter).glob("adapter_model.*")] if source.adapter else []
        own = split_reference(str(settings.scorer))
        return {
            "name": self._config.name,
            "model": {
                "base": source.base,
                "revision": source.revision,
                "adapter": source.adapter,
                "adapter_sha256": hash_file(max(weights)) if weights else None,
                "run": source.run and source.run.id,
            },
            "scorer": test.scorer_name,
            "scorer_sha256": own and hash_file(own[0]),
            "eval": settings.model_dump(mode="json") | {"max_new_tokens": test.max_new_tokens},
            "data": {
                name: describe_rows(it.dataset)["rows_hash"] for name, it in self._exams.items()
            },
        }

    @cached_property
    def _longest(self) -> Row:
        encoder = self._exams["test"].encoder
        return max((row for _, row in self._rows.values()), key=lambda it: len(encoder.prompt(it)))

    def objection(self, text: str) -> str | None:
        if self._chat.inert(text) != text and self._chat.inert(self.current) == self.current:
            return "It holds one of the model's control tokens."
        try:
            fits = len(Encoder(self._chat, text).prompt(self._longest)) < self._chat.context
        except BadRow as fault:
            return f"The model's chat template can't take it: {fault}."
        return None if fits else "With the longest input, it overflows the model's context."

    @cached_property
    def _policy(self) -> "Policy":
        from carl.engine.opening import open_policy

        context = self._context
        context.emit(Event("activity", f"Loading {self._source.name}"))
        device = setting("device", context.cwd, self._settings["device"])
        policy = open_policy(self._source, self._chat, device)
        policy.poll = context.poll
        return policy

    def score(self, text: str, examples: Sequence[Example]) -> list[Outcome]:
        encoder, found = Encoder(self._chat, text), {}
        for name, exam in self._exams.items():
            rows = {it.id: self._rows[it.id][1] for it in examples if self._rows[it.id][0] == name}
            if rows:
                results = self._results(replace(exam, encoder=encoder), [*rows.values()])
                for (id, row), result in zip(rows.items(), results, strict=True):
                    found[id] = _outcome(result, len(encoder.prompt(row)))
        return [found[each.id] for each in examples]

    def _results(self, exam: Exam, rows: list[Row]) -> list[Result]:
        if not isinstance(panel := exam.measure, Panel):
            return exam.evaluator(self._policy)(rows)
        is_ours = judges.Purse.of(panel.settings, self._context).allow(self._purse.left)
        with self._purse.paying() as book:
            try:
                return exam.evaluator(self._policy)(rows)
            except Refused as refusal:
                if is_ours or refusal.code != OUT_OF_MONEY:
                    raise
                hint = "That is eval.judge.max_budget_usd, which a resume grants again."
                raise Refused("carl.evolve.judges_cap", refusal.message, hint) from refusal
            finally:
                book(Decimal(f"{panel.bench.take_cost()['dollars']:.9f}").normalize())

    def judge(self, before: Sequence[Outcome], after: Sequence[Outcome]) -> dict[str, Any]:
        settings, test = self._config.eval, self._exams["test"]
        results = [[Result(**each.kept) for each in outcomes] for outcomes in (before, after)]
        tested, retained = ([it[part] for it in results] for part in _parts(len(test.rows)))
        scorings, margin = {"test": (tested[0], tested[1])}, None
        if settings.retain and (retain := self._exams.get("retain")):
            margin = settings.retain_margin(same_scorer=retain.scorer_name == test.scorer_name)
            scorings["retain"] = retained[0], retained[1]
        found = gate_of(self._config, self._exams, scorings, margin)
        for old, new in _GATE_WORDS.items():
            found["reasons"] = [each.replace(old, new) for each in found["reasons"]]
        self._note_cut_replies(found)
        if isinstance(panel := test.measure, Panel):
            for which, own in zip(
                (" with the current prompt", " with the winner"), tested, strict=True
            ):
                self.cautions += summary.cautions(concluding.summarised(panel, own), which)
        # Fewer of the same rows are no fresh test.
        uses = marks.counted(self._whole_test, self._run)["test_set_uses"]
        return found | marks.identify(test.dataset) | {"test_set_uses": uses}

    def _note_cut_replies(self, found: dict[str, Any]) -> None:
        """A prompt may win only because its replies end before the limit does."""
        if isinstance((test := self._exams["test"]).measure, str):
            return
        seen = {" with the current prompt": found["before"], " with the winner": found["after"]}
        if message := profiles.cut_off_warning(seen, test.scorer_name, test.max_new_tokens):
            self.cautions += [("carl.eval.cut_off", f"{message} Try a higher eval.max_new_tokens.")]

    def close(self) -> None:
        vars(self).pop("_policy", None)


def _parts(count: int) -> tuple[slice, slice]:
    return slice(count), slice(count, None)


def _outcome(result: Result, prompt_tokens: int) -> Outcome:
    said = [] if result.answer is None else [f"The right answer: {result.answer}"]
    if result.score is None:
        said.append(f"No score: {gate.why_unscored([result])}")
    elif result.score not in (0, 1):
        said.append(f"Score: {result.score:.3g}")
    said += ["No answer was found in the reply"] * (result.status == "unparsed")
    said += ["The reply was cut off"] * (result.stopped is False and result.score != 1)
    said += [f"The scorer's notes: {result.details}"] * bool(result.details)
    kept = {key: value for key, value in asdict(result).items() if key not in _NOT_KEPT}
    tokens = prompt_tokens + (result.tokens or len(result.pieces or ()))
    feedback = ". ".join(said) or f"Score: {result.score:g}"
    return Outcome(result.score, result.completion or "", feedback, tokens, kept)
