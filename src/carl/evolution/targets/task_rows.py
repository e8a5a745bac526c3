"""A config's rows, split for a search. The test rows are those that training would be tested on."""

from dataclasses import dataclass, replace
from typing import Any

from carl.data.dataset import Dataset
from carl.data.doubts import DOUBTFUL
from carl.data.rows import BadRow, Row
from carl.data.splits import split_off, without_overlap
from carl.evals import lineage
from carl.runtime.models import ModelSource, ancestry
from carl.runtime.operation import Context
from carl.train import planning, sets
from carl.train.schema import Config
from carl_core.errors import InputError

DEV_SHARE = 0.5
MOST_TRAIN = 2000
"""A search draws a few examples a round, so it never gets through more."""


@dataclass
class Rows:
    config: Config
    sets: dict[str, Dataset]
    """`train`, `dev` and `test`; and `retain`, if those rows get the same prompt."""
    whole_test: Dataset
    """Before any row was left out."""
    longest_reply: int | None
    cautions: list[tuple[str, str]]


def gather(given: Config, source: ModelSource, settings: dict[str, Any], context: Context) -> Rows:
    tested = given.model_copy(deep=True)
    tested.eval.gate = "metric" if given.eval.gate == "none" else given.eval.gate
    config, stages, found = planning.outline(tested, context.poll)
    train, test = found["train"], found["test"]
    if config.data.dev:
        dev = sets.Loader(config, context.poll).held_out(config.data.dev).without_duplicates()
        dev = without_overlap(dev, test.rows, "the test data")
        train = without_overlap(train, dev.rows, "the dev data")
    else:
        spare = found["dev"].rows if "dev" in found else []
        whole = replace(train, rows=[*train.rows, *spare]).without_duplicates()
        train, dev = split_off(whole, DEV_SHARE, settings["dev_rows"])
    chosen = {"train": train.without_duplicates(), "dev": dev, "test": test}
    if (retain := config.eval.retain) and retain.system_prompt is None:
        chosen["retain"] = found["retain"]
    seen = lineage.seen_by(ancestry(context.cwd, source.adapter, source.base), context.poll)
    chosen = {name: _prompted(rows) for name, rows in chosen.items()}
    chosen["test"] = _unseen(chosen["test"], seen)
    most = {"train": MOST_TRAIN, "dev": settings["dev_rows"]}
    chosen = {
        name: _first(it, most.get(name, settings["test_rows"])) for name, it in chosen.items()
    }
    cautions = [(DOUBTFUL, doubt) for doubt in dict.fromkeys([*train.doubts, *test.doubts])]
    cautions += seen.cautions(chosen["test"].rows)
    for name in ("train", "test"):
        if chosen[name].dropped:
            message = f"Left out of the {name} rows: {chosen[name].describe_drops()}."
            cautions.append(("carl.data.dropped", message))
    if count := sum(row.prompt_key in seen.keys for row in chosen["dev"].rows):
        message = (
            f"The model was trained on {count} of the dev rows, so the search will see few of its "
            "failures. Give fresh rows in data.dev and data.train."
        )
        cautions.append(("carl.eval.seen_before", message))
    return Rows(config, chosen, test, stages[-1].max_new_tokens, cautions)


def _prompted(rows: Dataset) -> Dataset:
    def check(row: Row) -> None:
        if row.text is not None:
            raise BadRow("a plain document, which has no prompt")
        if row.messages[0]["role"] == "system":
            raise BadRow("a system message of its own")

    if rows.rows and not (rows := rows.keeping(check)).rows:
        raise InputError(
            "carl.evolve.no_prompt",
            f"A system prompt would reach no row of {rows.name}: {rows.describe_drops()}.",
            "Give rows with a prompt and an answer, and move their system message to "
            "preprocessing.system_prompt.",
        )
    return rows


def _unseen(rows: Dataset, seen: lineage.Seen) -> Dataset:
    def check(row: Row) -> None:
        if row.prompt_key in seen.keys:
            raise BadRow("a prompt that the model was trained on")

    return rows.keeping(check)


def _first(rows: Dataset, most: int) -> Dataset:
    """By hash, so that neither the file's order nor its later rows change which they are."""
    return replace(rows, rows=sorted(rows.rows, key=lambda row: (row.prompt_key, row.id))[:most])
