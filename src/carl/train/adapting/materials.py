"""What an update works with: the adapter, the prompts, and the rows that decide."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from carl.data.dataset import Dataset, load_dataset
from carl.data.encoding import Encoder
from carl.data.rows import BadRow, Row
from carl.data.splits import without_overlap
from carl.evals import lineage
from carl.evals.exam import Exam, keeping_enough, rows_hash
from carl.runtime.models import ModelSource, ancestry, trained_by
from carl.runtime.operation import Context
from carl.runtime.runs import Run
from carl.train import defaults
from carl.train.backends import finding
from carl.train.backends.native import Native
from carl.train.config import config_of
from carl.train.plan import Plan
from carl.train.planning import make_plan
from carl.train.schema import Coherence, Config, Lora
from carl_core.comparison import MIN_ROWS
from carl_core.errors import InputError

Columns = Mapping[str, str | None]
OF_A_PROMPT = ("prompt", "input", "messages", "system", "tools")


@dataclass(frozen=True)
class Origin:
    run: Run
    source: ModelSource
    runs: list[Run]
    """The run, and those that it descends from."""
    trained: Run
    """The newest of them that `carl train` made. Its held-out rows and its scorer are used."""

    @classmethod
    def of(cls, run: Run, context: Context) -> "Origin":
        source = trained_by(run)
        if not source.adapter or source.documents:
            fault = "was trained on documents" if source.adapter else "trained all of its weights"
            raise InputError(
                "carl.adapt.unsuitable",
                f"Run {run.id} {fault}, and an update needs an adapter that answers prompts.",
                "Give a run that trained a LoRA adapter on prompts.",
            )
        runs = ancestry(context.cwd, source.adapter)
        if not (trained := next((each for each in runs if "adapted" not in each.read()), None)):
            raise InputError(
                "carl.run.not_found",
                f"The training run that {run.id} was adapted from is no longer where it was.",
                "Put it back: its held-out rows are needed.",
            )
        return cls(run, source, runs, trained)

    def config(self) -> Config:
        """That of the training run, starting from this adapter."""
        config = config_of(self.trained)
        config.hypothesis, config.model.lora = None, Lora()
        config.model.start_adapter, config.model.revision = (
            self.source.adapter,
            self.source.revision,
        )
        if config.preprocessing.chat_template == "auto":
            # Its config is from before this key, when the model's own template was always used.
            config.preprocessing.chat_template = "model"
        for block in (config.training, *(config.training.stages or [])):
            # No stage is run, so the run's resonant needn't be on this machine.
            block.coherence = Coherence()
        # The update is our engine's work, in this process, whatever trained the run.
        training = config.training
        training.processes = training.strategy = None
        ours = {it.method for it in defaults.stages_of(config)} <= {*Native.methods}
        # Some stages can be planned only for their own backend, and the plan gives the exams.
        if ours and not finding.find(training.backend).scores_itself:
            training.backend, training.backend_options = Native.name, None
        return config


@dataclass(frozen=True)
class Materials:
    origin: Origin
    plan: Plan
    encoder: Encoder
    """For the prompts. It adds the system prompt that `carl infer` would."""
    prompts: Dataset
    deciding: Exam
    role: str
    """Of the deciding rows: `dev`, or `test` if there are none."""
    warnings: list[tuple[str, str]]

    def held_out_keys(self) -> set[str]:
        exams = (self.deciding, *self.plan.exams.values())
        return {row.prompt_key for exam in exams for row in exam.rows}


def prepare(
    origin: Origin, data: str, columns: Columns | None, dev: str | None, context: Context
) -> Materials:
    prompts = _load_prompts(data, columns, origin.trained, context)
    plan = make_plan(origin.config(), context)
    _check_unchanged(plan, origin.trained)
    encoder = Encoder(plan.encoder.chat, origin.source.system_prompt)

    def fits(row: Row) -> None:
        if len(encoder.prompt(row)) >= encoder.chat.context:
            raise BadRow(f"a prompt over the model's {encoder.chat.context} tokens")

    prompts = keeping_enough(prompts, fits, "prompt")
    role = "dev" if dev or "dev" in plan.exams else "test"
    # The training run's own held-out rows may share a file with those that it trained on.
    earlier = [run for run in origin.runs if dev or run != origin.trained]
    seen = lineage.seen_by(earlier, context.poll)
    exam = _given_dev(dev, plan, origin, context) if dev else plan.exams[role]
    if role == "dev":
        exam = _unseen(exam, seen, context)
    if len(exam.rows) < MIN_ROWS:
        raise _too_few(len(exam.rows), exam.dataset)
    warnings = [*_drops(prompts, exam.dataset)]
    warnings += seen.cautions(plan.exams["test"].rows if "test" in plan.exams else [])
    if doubt := exam.doubt():
        warnings.append(("carl.eval.gold_fails", doubt))
    return Materials(origin, plan, encoder, prompts, exam, role, warnings)


def _drops(*datasets: Dataset) -> Iterator[tuple[str, str]]:
    for each in datasets:
        if each.dropped:
            yield "carl.data.dropped", f"Left out of {each.name}: {each.describe_drops()}."


def _load(source: str, usual: Columns, context: Context) -> Dataset:
    try:
        return load_dataset(source, usual, context.poll)
    except InputError as error:
        if error.code != "carl.data.columns" or not any(usual.values()):
            raise
    # The run's own column names don't fit this file.
    return load_dataset(source, {it: None for it in usual if usual[it] is None}, context.poll)


def _load_prompts(source: str, columns: Columns | None, run: Run, context: Context) -> Dataset:
    """Without any answers that the file has."""
    usual = {it: name for it, name in run.named_columns("train").items() if it in OF_A_PROMPT}
    if columns is None:
        rows = _load(source, usual, context)
    else:
        unwanted = {it: None for it in usual if usual[it] is None}
        rows = load_dataset(source, {**unwanted, **columns}, context.poll)

    def asked(row: Row) -> Row:
        turns = row.prompt if row.text is None else [{"role": "user", "content": row.text}]
        return Row(row.line, turns, tools=row.tools, file=row.file)

    return replace(rows, rows=[*map(asked, rows.rows)])


def _check_unchanged(plan: Plan, run: Run) -> None:
    if not plan.exams.keys() & {"dev", "test"}:
        raise InputError(
            "carl.adapt.unsuitable",
            f"Run {run.id} held no rows out, so there is no exam to compare a copy by.",
            "Give a run that was evaluated: one whose eval.gate is not none.",
        )
    described = run.surface()["data"]
    for name, exam in plan.exams.items():
        if rows_hash(exam.dataset) != described.get(name, {}).get("rows_hash"):
            raise InputError(
                "carl.data.changed",
                f"The {name} rows of run {run.id}, from {exam.dataset.source}, have changed.",
                "Put the run's data files back as they were.",
            )


def _given_dev(source: str, plan: Plan, origin: Origin, context: Context) -> Exam:
    rows = _load(source, origin.trained.named_columns("test"), context).without_duplicates()
    judged = (row for name, exam in plan.exams.items() if name != "dev" for row in exam.rows)
    rows = without_overlap(rows, judged, "the rows that are kept for the verdict")
    return replace(plan.exams.get("dev") or plan.exams["test"], dataset=rows)


def _unseen(exam: Exam, seen: lineage.Seen, context: Context) -> Exam:
    def check(row: Row) -> None:
        if row.prompt_key in seen.keys:
            raise BadRow("a prompt that the model was trained on")

    if len((rows := exam.dataset.keeping(check)).rows) < MIN_ROWS:
        raise _too_few(len(rows.rows), rows)
    return replace(exam, dataset=rows).fitted("dev", context.poll)


def _too_few(count: int, rows: Dataset) -> InputError:
    dropped = f" Left out: {rows.describe_drops()}." if rows.dropped else ""
    return InputError(
        "carl.data.too_few_rows",
        f"{count} rows of {rows.name} can decide, and a verdict needs {MIN_ROWS}.{dropped}",
        "Pass --dev FILE, with answers, for prompts that the model was not trained or tested on.",
    )
