"""`carl data augment`: check new rows, mark them, and add them to a file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from carl.data.checking import by_reason
from carl.data.curation.copies import copies, repeats
from carl.data.drops import Tally
from carl.data.rows import Drop, Row
from carl.evals.lineage import HELD_OUT
from carl.research.failures import again, output, store
from carl.research.failures.clusters import clusters_of
from carl.research.failures.intake import Target
from carl.research.failures.known import Known
from carl.research.freezing import thawed
from carl.runtime import trace
from carl.runtime.operation import Context, Use
from carl.runtime.runs import Run
from carl_core.errors import InputError
from carl_core.files import locked, to_json
from carl_core.redaction import excerpt

MARK_FORMAT = 1
HELD_OUT_COPY = "being too like a held-out row"
"""One reason for dev and test rows, and with no line, likeness or row to it."""


def augment(
    run: Run, given: str, cluster: str, file: str | None, model: str | None, context: Context
) -> dict[str, Any]:
    writer, scored = _writer(model, context), store.every(run)
    aim = _cluster(run, cluster, scored)
    mark = {"format": MARK_FORMAT, **writer, "run": run.id, "cluster": aim}
    known = Known.of(run, context.poll)
    target = Target.of(known)
    items, unused = target.read(given, context.cwd)
    dropped = Tally(item for item in items if isinstance(item, Drop))
    rows = [replace(item, model_written=mark) for item in items if isinstance(item, Row)]
    held = [*known.rows(*HELD_OUT), *(row for each in scored if not each.own for row in each.rows)]

    # One writer at a time chooses the file, reads it and replaces it.
    with locked(store.folder_of(run).parent):
        path, earlier = output.choose(run, file, context)
        for use in (Use("read", earlier), Use("write", path)):
            context.require(use)
        carried = _carried(target)
        there = output.rows_in(earlier, carried)
        ids = {row.id for row in there}
        fresh = _unrepeated([row for row in rows if row.id not in ids], there, known, dropped)
        shows = copies(fresh, held, context)
        fresh = _without(fresh, shows)
        alike = repeats(fresh, [row for row in there if row.model_written], context)
        for row in _without(fresh, [not each for each in alike]):
            dropped.add(Drop(row.line, "being nearly the same as another new row", row.file))
        fresh = _without(fresh, alike)
        missing = [row for row in carried if row.id not in ids] if fresh or there else []
        if fresh or missing:
            context.poll()
            lines = output.lines_of(missing, known.sets.get(target.name, target.like).columns)
            path.parent.mkdir(parents=True, exist_ok=True)
            output.append(path, earlier, lines + output.lines_of(fresh, target.like.columns))
        else:
            path = earlier

    whole = [*there, *missing, *fresh]
    unplaced = [{"reason": HELD_OUT_COPY, "count": sum(shows), "first": []}] * any(shows)
    training = again.training(run, _settings(target, path, context.cwd), context.cwd)
    return {
        "run_id": run.id,
        "cluster": aim,
        "rows": len(items),
        "kept": len(fresh),
        "already_there": sum(row.id in ids for row in rows),
        "drops_by_reason": by_reason(dropped) + unplaced,
        "output": str(path) if whole else None,
        "output_rows": len(whole),
        "model_written": sum(bool(row.model_written) for row in whole),
        "mark": mark,
        "row_form": target.form(),
        **(training if whole else dict.fromkeys(training)),
        "warnings": [*_warnings(target, whole, unused)],
    }


def _writer(model: str | None, context: Context) -> dict[str, str | None]:
    """An agent's is taken from its identity and its steps, and never from what it says."""
    principal = context.principal
    if not principal.is_agent:
        # No login, since data is shared and published.
        return {"by": "person", "session": None, "model": model}
    if model is not None:
        raise InputError(
            "carl.usage.invalid", "An agent can't say which model wrote its rows.", "Leave it out."
        )
    chats = trace.steps(1, chain=principal.session, action="chat") if principal.session else []
    model = chats[0].details.get("model") if chats else None
    return {"by": principal.label, "session": principal.session, "model": model}


def _cluster(run: Run, reference: str, scored: list[store.Scored]) -> str:
    ids = [*dict.fromkeys(cluster.id for each in scored for cluster in clusters_of(each))]
    if len(found := [id for id in ids if reference and id.startswith(reference)]) == 1:
        return found[0]
    look = f"`carl eval failures {run.id}`"
    if not scored:
        message, hint = f"Run {run.id}'s failures haven't been looked at.", f"Start with {look}."
    else:
        message = (
            f"'{reference}' names {'several' if found else 'none'} of run {run.id}'s clusters."
        )
        hint = f"It has {', '.join(found or ids) or 'none'}. See {look}."
    raise InputError("carl.failures.no_such_cluster", message, hint)


def _carried(target: Target) -> list[Row]:
    """The file takes the place of one that the run read, so it begins with those rows."""
    rows = target.known.rows(target.name)
    if target.known.config.preprocessing.system_prompt:
        # A `system` column would be passed over, and a system turn is not.
        own = {row.id for row in rows if row.messages and row.messages[0]["role"] == "system"}
        rows = [replace(row, conversational=True) if row.id in own else row for row in rows]
    return rows if target.runs_code else [replace(row, columns={}) for row in rows]


def _unrepeated(rows: list[Row], there: list[Row], known: Known, dropped: Tally) -> list[Row]:
    def key(row: Row) -> str:
        # A prompt may have many pairs, but a second answer to it would only contradict the first.
        return row.id if row.chosen else row.prompt_key

    reasons = dict.fromkeys(map(key, there), "the prompt of another new row")
    reasons |= dict.fromkeys(map(key, known.trained), "a prompt that is trained on already")
    kept = []
    for row in rows:
        if reason := reasons.get(key(row)):
            dropped.add(Drop(row.line, reason, row.file))
        else:
            reasons[key(row)] = "the prompt of another new row"
            kept.append(row)
    return kept


def _without(rows: list[Row], unwanted: Sequence[bool]) -> list[Row]:
    return [row for row, out in zip(rows, unwanted, strict=True) if not out]


def _settings(target: Target, path: Path, cwd: Path) -> list[str]:
    """Neither a mix nor a stage's data is split, so the held-out rows stay as they were."""
    known, file = target.known, again.shown(path, cwd)
    if target.name == "mix":
        key = "data.mix"
        settings = [f"{key}.share=null"] * bool(
            known.config.data.mix and known.config.data.mix.share
        )
    else:
        key, settings = f"training.stages.{len(known.stages) - 1}", []
    # Bare, such a name would be read as YAML.
    file = json.dumps(file) if file.startswith(("[", "{", "'", '"')) else file
    settings = [f"{key}.data={file}", f"{key}.columns={{}}", *settings]
    # The run's config holds the length of its longest row, and a new one may be longer.
    fitted = thawed(known.run).preprocessing.max_length is None
    return settings + ["preprocessing.max_length=null"] * fitted


def _warnings(target: Target, whole: list[Row], unused: list[str]) -> Iterator[dict[str, str]]:
    if unused:
        names = ", ".join(excerpt(name, 60) for name in unused[:10])
        message = f"Columns that were left out: {names}. A row is {to_json(target.form())}."
        yield {"code": "carl.augment.unused_columns", "message": message}
    total = len(whole) + (len(target.like.rows) if target.name == "mix" else 0)
    written = sum(bool(row.model_written) for row in whole)
    written += target.like.model_written if target.name == "mix" else 0
    if 2 * written > total:
        message = (
            f"{written} of the {total} training rows would be model-written, and would outweigh "
            "the real ones."
        )
        yield {"code": "carl.augment.mostly_model_written", "message": message}
