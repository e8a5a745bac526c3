"""A new adapter against other models, by the usual evaluation and comparison."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carl.data import sources as data
from carl.data.columns import parse_columns
from carl.data.dataset import load_dataset
from carl.evals import comparing, lineage, standalone, stored_scores
from carl.evals.judging import flags
from carl.evals.operations import checked_scorer
from carl.evals.scorers import JUDGE
from carl.genome import sources
from carl.runtime import registry
from carl.runtime.models import ModelSource
from carl.runtime.operation import Context, Use
from carl.runtime.runs import CANDIDATE, Run
from carl.runtime.settings import setting
from carl_core.errors import CarlError, InputError, Interrupted, Refused

VERDICTS = ("worse", "inconclusive", "better")


@dataclass(frozen=True)
class Rival:
    label: str
    source: ModelSource
    tested_like: Sequence[str] = ()
    """Runs whose test rows are its held-out rows."""


class Measurer:
    def __init__(
        self, context: Context, arguments: Mapping[str, Any], trained_by: Sequence[str]
    ) -> None:
        """`trained_by` are the runs that the new adapter descends from."""
        self._context, self._given = context, arguments
        self._runs = {run.id: run for run in registry.known_runs(context.cwd, everywhere=True)}
        self._trained_by = tuple(self._runs[id] for id in trained_by if id in self._runs)
        self._data = arguments["data"] and data.locate(arguments["data"], context.cwd)
        self._scorer = arguments["scorer"] and checked_scorer(
            arguments["scorer"], None, context.cwd
        )
        self._columns: standalone.Columns | None = parse_columns(arguments["columns"]) or None
        self.wanted = not arguments["no_compare"]
        if (self._data or self._scorer) and not self.wanted:
            flag = "--data" if self._data else "--scorer"
            raise _usage(f"--no-compare has no use for {flag}.", "Leave out one of them.")
        if self._columns and not self._data:
            raise _usage("--columns names those of --data.", "Give --data too.")
        if self._scorer == JUDGE:
            hint = "Export the adapter, and score it with `carl eval run --judge`."
            raise _usage("Judges cost money, and aren't called from here.", hint)
        self.tested_like: list[str] = []
        """Evaluations of the new adapter, by which its held-out rows can be found again."""

    def uses(self, tested_like: Sequence[str]) -> Iterator[Use]:
        if not self.wanted:
            return
        yield from data.reading(self._data)
        yield from lineage.reads(self._trained_by)
        scorers = [self._scorer]
        for run in () if self._data else filter(None, map(self._runs.get, tested_like)):
            yield from lineage.reads([run])
            scorers.append(self._scorer or run.config()["eval"]["scorer"])
        for scorer in dict.fromkeys(scorers):
            if scorer != JUDGE:
                yield from flags.uses(scorer, self._context, {}, None)

    def check(self) -> None:
        """Before the long work, so that it isn't done for rows that can't be read."""
        if not self._data:
            return
        if self._columns is None and self._trained_by:
            # As `carl eval run` does, it tries the names that the run needed.
            with suppress(InputError):
                theirs = self._trained_by[0].named_columns("test")
                load_dataset(self._data, theirs, self._context.poll)
                self._columns = theirs
                return
        load_dataset(self._data, self._columns or {}, self._context.poll)

    def compare(self, new: ModelSource, rivals: Sequence[Rival]) -> list[dict[str, Any]]:
        """For each rival and set of rows: a comparison, with the rival as baseline, or why not."""
        found: list[dict[str, Any]] = []
        scored: dict[str | None, Run] = {}
        for rival in rivals if self.wanted else ():
            for like in [None] if self._data else dict.fromkeys(rival.tested_like) or [None]:
                entry = {"against": rival.label, "rows": None, "comparison": None, "why_not": None}
                try:
                    found.append(entry | self._one(new, rival, like, scored))
                except CarlError as error:
                    if self._data or isinstance(error, Interrupted | Refused):
                        raise
                    found.append(entry | {"why_not": error.message})
        self.tested_like = [run.id for run in scored.values()]
        if missed := [*dict.fromkeys(each["against"] for each in found if each["why_not"])]:
            message = f"It was not compared with {' or '.join(missed)}."
            self._context.warn_of(
                CarlError("carl.genome.not_compared", message, "Give held-out rows with --data.")
            )
        return found

    def _one(
        self, new: ModelSource, rival: Rival, like: str | None, scored: dict[str | None, Run]
    ) -> dict[str, Any]:
        if not (self._data or like):
            raise _usage("No held-out rows are on record for it.", "")
        if like and like not in self._runs:
            raise _usage(f"Run {like}, which has its held-out rows, is not on this machine.", "")
        run = self._runs[like] if like else None
        if like not in scored:
            scored[like] = self._score(new, run, self._trained_by)
        # Rows that are given lose the same prompts on both sides. A run's own are never cut.
        runs = self._score(rival.source, run, () if run else self._trained_by), scored[like]
        before, after = (stored_scores.of_run(each, CANDIDATE) for each in runs)
        comparison = comparing.compare(
            before,
            after,
            self._context,
            min_gain=0,
            margin=None,
            lower_is_better=False,
            common=False,
        )
        rows = scored[like].surface()["data"]["test"]
        return {
            "rows": data.short_name(rows["path"]),
            "comparison": comparison | {"test_set": rows["rows_hash"]},
        }

    def _score(self, source: ModelSource, like: Run | None, trained_by: tuple[Run, ...]) -> Run:
        request = standalone.Request(
            source,
            like,
            data=self._data,
            columns=self._columns,
            scorer=self._scorer,
            pattern=None,
            system_prompt=None,
            max_new_tokens=None,
            trained_by=trained_by,
        ).completed()
        if request.scorer == JUDGE:
            raise _usage("Its rows are scored by judges, which cost money. Give a --scorer.", "")
        device = setting("device", self._context.cwd, self._given["device"])
        return Run(Path(standalone.evaluate(request, device, self._context)["run_dir"]))


def outcome(entries: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """The least favourable, since the library shows only one."""
    made = [each["comparison"] for each in entries if each["comparison"]]
    worst = min(made, key=lambda it: (VERDICTS.index(it["verdict"]), it["gain"]), default=None)
    return sources.outcome_of(worst and worst | {"passed": worst["verdict"] == "better"})


def _usage(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
