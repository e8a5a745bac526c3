"""The config that a hypothesis or a proposal starts from, and that config with a change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from carl.data.sources import is_remote, split_selector
from carl.evals.exam import rows_hash
from carl.evals.user_scorer import split_reference
from carl.runtime import registry, trust
from carl.runtime.access.places import Places, project_of
from carl.runtime.operation import Context
from carl.runtime.project import CONFIG_NAME
from carl.runtime.runs import CONFIG, EVALUATION, Run
from carl.train import defaults, sets
from carl.train.backends import finding, support
from carl.train.config import Override, load_config, parse_set
from carl.train.keys import THE_EXAM, Keys, changes, keys_of
from carl.train.needs import data_uses
from carl.train.planning import outline
from carl.train.schema import Config
from carl_core.errors import CarlError, InputError


@dataclass(frozen=True)
class Settled:
    """What training would make of a config, as far as is known without the model."""

    config: Config
    keys: Keys
    scorer: str
    test_set: str | None


def settle(given: Config, context: Context) -> Settled:
    for use in data_uses(given):
        context.require(use)
    config, stages, rows = outline(given, context.poll)
    for stage in stages:
        count = len(sets.rows_for(stage, stages, rows))
        defaults.fill_controls(stage, count, lora=config.model.lora is not None)
    test_set = rows_hash(rows["test"]) if "test" in rows else None
    return Settled(given, keys_of(config, stages), str(config.eval.scorer), test_set)


@dataclass
class Start:
    context: Context
    file: Path | None
    flags: list[Override]
    run: Run | None = None
    kind: str = "hypothesis"
    """What the change is called in errors."""
    reads_data: bool = True
    """If not, the config must be a run's, and a change must leave its rows and method alone."""

    @classmethod
    def after(cls, run: Run, context: Context, *, kind: str, reads_data: bool) -> "Start":
        flags: list[Override] = [("hypothesis", None, kind)]
        if run.config()["preprocessing"].get("chat_template", "auto") == "auto":
            # Its config is from before this key, when the model's own template was always used.
            flags.append(("preprocessing.chat_template", "model", kind))
        return cls(context, run.path / CONFIG, flags, run, kind, reads_data)

    @classmethod
    def of(cls, context: Context, arguments: Mapping[str, Any]) -> "Start":
        """It reads no config yet."""
        named = {"model": "model.base", "data": "data.train"}
        flags = [(key, arguments[it], f"--{it}") for it, key in named.items() if arguments[it]]
        flags.append(("hypothesis", None, "hypothesize"))
        if arguments["run"] is not None:
            run = trained_run(context, arguments["run"])
            return cls(context, run.path / CONFIG, flags, run)
        if arguments["config"] is not None:
            return cls(context, context.cwd / Path(arguments["config"]).expanduser(), flags)
        file = trust.folder_of(context.cwd) / CONFIG_NAME
        return cls(context, file if file.is_file() else None, flags)

    def load(self, assignments: Sequence[str] = ()) -> Config:
        overrides = [*self.flags, *self._thawed, *map(parse_set, assignments)]
        return load_config(self.file, overrides, self.context.cwd)

    @cached_property
    def _thawed(self) -> list[Override]:
        """A run's max_length that only fitted its rows would drop them under a longer prompt."""
        if not self.run or self.run.config()["preprocessing"]["overlong"] != "drop":
            return []
        dropped = any(it["code"] == "carl.data.dropped" for it in self.run.read()["warnings"])
        return [] if dropped else [("preprocessing.max_length", None, "hypothesize")]

    @cached_property
    def settled(self) -> Settled:
        return self._settle(self.load())

    def _settle(self, config: Config) -> Settled:
        if self.reads_data:
            return settle(config, self.context)
        backend = finding.find(config.training.backend)
        support.refuse_unsupported(backend, config, defaults.stages_of(config))
        return Settled(config, keys_of(config), str(config.eval.scorer), None)

    def changed(self, assignments: Sequence[str]) -> Settled:
        """Refuses a change of nothing, and one that would be judged by another exam."""
        before, config = self.settled, self.load(assignments)
        if config.eval != before.config.eval or config.hypothesis:
            raise self._moves_the_goal(f"A {self.kind} can't change `eval` or `hypothesis`.")
        after = self._settle(config)
        if after.scorer != before.scorer:
            # The scorer was left to the data and the method, and must not follow the change.
            after = self._settle(self.load([*assignments, f"eval.scorer={before.scorer}"]))
        moved = [each["key"] for each in changes(before.keys, after.keys)]
        if after.test_set != before.test_set or any(key.startswith(THE_EXAM) for key in moved):
            raise self._moves_the_goal("That would change the test rows.")
        if not moved:
            raise InputError(
                f"carl.{self.kind}.no_change",
                f"{', '.join(assignments) or 'That'} changes nothing in this training.",
                "It has that value already, or its method doesn't use the key.",
            )
        if config.model.start_adapter and any(key.startswith("model.lora.") for key in moved):
            message = "model.lora can't differ from that of model.start_adapter."
            raise InputError("carl.config.invalid", message, "Change something else.")
        return after

    def _moves_the_goal(self, message: str) -> CarlError:
        return InputError(
            f"carl.{self.kind}.changes_eval",
            f"{message} Scores on another exam can't be compared.",
            "Make that change in the config that you start from. To try other training rows, first "
            "give the test rows a file of their own, as data.eval.",
        )

    def overreach(self, assignments: Sequence[str]) -> str | None:
        """What a model may not put in a config that a person will train, if this does."""
        before, after = self.load(), self.load(assignments)
        if any(map(split_reference, {*after.scorer_names()} - {*before.scorer_names()})):
            return "You may not add a Python reward or scorer."
        places = Places(project_of(self.context))
        for source in {*after.sources()} - {*before.sources()}:
            if not is_remote(source) and places.of(split_selector(source)[0]) != "project":
                return "You may name only ordinary files inside the project."
        return None


def trained_run(context: Context, reference: str) -> Run:
    run = registry.find(context.cwd, reference, lambda damage: None, trained=True)
    if run.read()["method"] == EVALUATION:
        message = f"Run {run.id} is an evaluation, and trained nothing."
        raise InputError("carl.usage.invalid", message, "Name a training run: `carl run list`.")
    return run
