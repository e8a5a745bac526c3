"""What differs between two runs, or between a run and today, that no row asked for."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec

from carl.evals.exam import describe_rows
from carl.research.facts import Facts, Source, sources
from carl.research.sweeps.schema import Confounder
from carl.research.sweeps.sweep import Sweep
from carl.train import provenance
from carl.train.needs import data_uses
from carl.train.plan import outline
from carl.train.schema import Config
from carl_core.errors import CarlError

_HARMLESS = ("python", "platform", "safetensors")


def between(anchor: Facts, run: Facts, family: str | None) -> Iterator[Confounder]:
    yield from of_data(anchor.data, run.data)
    for name, digest in run.files.items():
        if anchor.files.get(name, digest) != digest:
            yield Confounder(code="file_drift", message=f"{name} changed since the anchor ran.")
    same_model = all(
        anchor.keys.get(k) == run.keys.get(k) for k in ("model.base", "model.revision")
    )
    expected = {"dtype": family == "model", "model_commit": not same_model}
    kept = {name: value for name, value in run.environment.items() if not expected.get(name)}
    yield from _of_environment(anchor.environment, kept)


def of_data(then: Mapping[str, Source], now: Mapping[str, Source]) -> Iterator[Confounder]:
    """A file may be saved anew, or gain rows that no run uses, without its rows changing."""
    for name, source in now.items():
        old = then.get(name, source)
        is_rewritten = old.path == source.path and old.sha256 != source.sha256
        if is_rewritten and old.rows_hash != source.rows_hash:
            message = f"The {name} data in {source.path} changed since the anchor ran."
            yield Confounder(code="data_drift", message=message)


def _of_environment(
    then: Mapping[str, str | None], now: Mapping[str, str | None]
) -> Iterator[Confounder]:
    for name, value in now.items():
        if value and (old := then.get(name)) and old != value:
            is_package = name in ("carl-workbench", *provenance.PACKAGES)
            yield Confounder(
                code="package_drift" if is_package else "environment_drift",
                blocking=name not in _HARMLESS,
                message=f"{name} was {old} for the anchor, and then {value}.",
            )


def read_now(sweep: Sweep, config: Config) -> dict[str, Source]:
    context = sweep.store.context
    for use in data_uses(config):
        context.require(use)
    rows = outline(config, context.poll)[2]
    return sources({name: describe_rows(each) for name, each in rows.items()}, sweep.store.root)


def since_the_anchor(sweep: Sweep) -> list[Confounder]:
    """What a row would meet if it ran now. Raises if the locked rows are gone."""
    now = read_now(sweep, sweep.config(None))
    if not (first := next(iter(sweep.runs(None).values()), None)):
        return []
    found = [*of_data(first.data, now)]
    if find_spec("torch") and find_spec("peft"):
        found += _of_environment(first.environment, provenance.packages())
    return found


def warn(sweep: Sweep) -> None:
    for each in since_the_anchor(sweep):
        hint = "It is recorded as a confounder of every row that runs now."
        sweep.store.context.warn_of(CarlError(f"carl.sweep.{each.code}", each.message, hint))


def same_rows(then: Mapping[str, Source], now: Mapping[str, Source]) -> bool:
    first, second = ({name: it.rows_hash for name, it in each.items()} for each in (then, now))
    return first == second
