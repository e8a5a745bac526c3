"""What a sweep holds fixed: the anchor's config, the test rows and the scorer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carl.evals.judging.panel import fingerprint
from carl.evals.scorers import JUDGE
from carl.evals.user_scorer import split_reference
from carl.research.anchor import canonical
from carl.research.sweeps.store import DEFINITION, TEST_ROWS
from carl.research.sweeps.sweep import Sweep
from carl.runtime.operation import Use
from carl.train.config import portable
from carl.train.defaults import stages_of
from carl.train.row_ids import read_ids
from carl.train.schema import Config
from carl_core.errors import InputError
from carl_core.hashing import hash_value

NEW_SWEEP = "Put it back as it was, or start a new sweep."


def anchor_hash(config: dict[str, Any], source: str) -> str:
    return hash_value([canonical(config), source])


def scorer_hash(config: Config, root: Path) -> str:
    settings = config.eval
    reference = split_reference(str(settings.scorer))
    # Git may check the scorer's file out with other line endings.
    code = reference[0].read_bytes().replace(b"\r\n", b"\n").hex() if reference else None
    if settings.scorer == JUDGE and settings.judge:
        code = fingerprint(settings.judge, settings.pattern)
    name = portable(settings.scorer, root, root, "scorer")
    return hash_value([name, settings.pattern, settings.max_new_tokens, code])


def require_one_head(config: Config, who: str) -> None:
    """A name or a hash means one resonant for good. The newest is another after every fit."""
    for stage in stages_of(config) if config.training.method else ():
        bonus = stage.coherence
        if stage.method == "grpo" and bonus.kind == "eml" and bonus.resonant in (None, "last"):
            raise InputError(
                "carl.sweep.unpinned",
                f"{who} would take the newest resonant, which may change between its runs.",
                "Set training.coherence.resonant to a name or a hash from `carl resonant list`.",
            )


def broken(sweep: Sweep) -> Iterator[InputError]:
    """It needs neither the data nor the runs."""
    definition, file = sweep.definition, sweep.folder / DEFINITION
    held, lock = definition.anchor, definition.locked_eval
    if definition.sweep_id != sweep.id:
        message = f"{file} is of sweep {definition.sweep_id}, but its folder is named {sweep.id}."
        hint = "Name the folder as it was. `create --parent` starts one sweep from another."
        yield InputError("carl.sweep.renamed", message, hint)
        return
    if anchor_hash(held.config, held.source) != held.config_hash:
        message = f"The anchor in {file} was edited, and a sweep holds it fixed."
        yield InputError("carl.sweep.anchor_changed", message, NEW_SWEEP)
        return
    if len(set(definition.seeds)) < len(definition.seeds):
        message = f"{file} lists a seed twice, which would hide the noise between seeds."
        yield InputError("carl.config.invalid", message, "Give each seed once.")
    ids = sweep.folder / TEST_ROWS
    sweep.store.context.require(Use("read", ids))
    if not ids.is_file() or hash_value(sorted(read_ids(ids))) != lock.test_set:
        message = f"{ids} no longer lists the locked test rows."
        yield InputError("carl.sweep.eval_changed", message, NEW_SWEEP)
    config = sweep.config(None)
    judge = config.eval.judge if config.eval.scorer == JUDGE else None
    if reference := split_reference(str(judge.sentinel if judge else config.eval.scorer)):
        sweep.store.context.require(Use("read", reference[0]))
    gone = reference and not reference[0].is_file()
    if gone or scorer_hash(config, sweep.store.root) != lock.scorer_hash:
        message = f"The scorer {lock.scorer} is not the one that the sweep locked."
        yield InputError("carl.sweep.scorer_changed", message, NEW_SWEEP)


def require_intact(sweep: Sweep) -> None:
    for error in broken(sweep):
        raise error
