"""A run's sets of rows. No prompt that is trained on is in any that is held out."""

from collections.abc import Callable, Sequence

from carl.data.columns import held_out_columns
from carl.data.dataset import Dataset, load_dataset
from carl.data.rows import BadRow, Row
from carl.data.splits import split_off, without_overlap
from carl.train.schema import Columns, Config, Stage
from carl_core.errors import InputError

MOST_SPLIT_TEST = 500
MOST_SPLIT_DEV = 200


class Loader:
    def __init__(self, config: Config, poll: Callable[[], None]) -> None:
        self._poll = poll
        # A column that happens to be called `system` must not displace the run's system prompt.
        self._unwanted = {"system": None} if config.preprocessing.system_prompt else {}
        self._usual, self._for_eval = config.data.columns, config.data.eval_columns

    def __call__(self, source: str, columns: Columns | None = None) -> Dataset:
        named = (self._usual if columns is None else columns).model_dump()
        return load_dataset(source, self._unwanted | named, self._poll)

    def held_out(self, source: str) -> Dataset:
        with held_out_columns("data.eval_columns"):
            return self(source, self._for_eval)

    def of_any_shape(self, source: str, columns: Columns | None) -> Dataset:
        """For a file that may or may not have the columns of the main one."""
        try:
            return self(source, columns)
        except InputError as error:
            if columns or error.code != "carl.data.columns" or not self._usual.model_fields_set:
                raise
        return self(source, Columns())


def set_name(stage: Stage, stages: Sequence[Stage]) -> str:
    """Of the rows that this stage trains on."""
    index = next(at for at, each in enumerate(stages) if each is stage)
    return f"stage {index}" if stage.data else "train"


def evaluates(config: Config) -> bool:
    return config.eval.gate != "none" or bool(config.data.eval or config.eval.retain)


def validates(stages: Sequence[Stage]) -> bool:
    return any(stage.eval_every or stage.keep_best or stage.early_stopping for stage in stages)


def gather(config: Config, stages: list[Stage], train: Dataset, load: Loader) -> dict[str, Dataset]:
    data, held = config.data, {}
    if data.eval:
        held["test"] = load.held_out(data.eval)
    elif evaluates(config):
        train, held["test"] = split_off(train, data.eval_fraction, MOST_SPLIT_TEST)
    if validates(stages) and data.dev:
        tested = held["test"].rows if held else []
        held["dev"] = without_overlap(load.held_out(data.dev), tested, "the test data")
    elif validates(stages):
        train, held["dev"] = split_off(train, data.dev_fraction, MOST_SPLIT_DEV)
    if retain := config.eval.retain:
        held["retain"] = load.of_any_shape(retain.data, retain.columns)

    trained = {"train": train}
    for stage in stages:
        if stage.data:
            # These often reuse the main file's prompts. They give way, so that test rows remain.
            rows = load.of_any_shape(stage.data, stage.columns)
            trained[set_name(stage, stages)] = _without_held_out(rows, list(held.values()))
    # After a split too: a held-out turn may lie inside a longer conversation that is trained on.
    held = {name: without_overlap(held[name], train.rows, "the training data") for name in held}
    if config.preprocessing.dedup == "exact":
        trained = {name: rows.without_duplicates() for name, rows in trained.items()}
    # A repeated row is not new evidence, and would narrow the interval for nothing.
    return trained | {name: rows.without_duplicates() for name, rows in held.items()}


def _without_held_out(rows: Dataset, held: Sequence[Dataset]) -> Dataset:
    keys = {row.prompt_key for dataset in held for row in dataset.rows}

    def check(row: Row) -> None:
        if not keys.isdisjoint(row.seen_prompt_keys):
            raise BadRow("a prompt that is held out")

    return rows.keeping(check)
