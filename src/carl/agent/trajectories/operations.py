"""`carl trace trajectories` and `carl trace export`."""

import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, get_args

from carl.agent import sessions
from carl.agent.trajectories import closings, reading
from carl.agent.trajectories.trajectory import Source, Trajectory
from carl.runtime import trust
from carl.runtime.extras import require_extra
from carl.runtime.operation import About, Context, Event, Use, operation
from carl.runtime.spool import Spool
from carl.runtime.uses import hub_host
from carl_core.errors import CarlError, InputError
from carl_core.files import to_json, write_private
from carl_core.paths import real
from carl_core.redaction import excerpt, mask_all

FORMATS = ("sft", "preference", "trajectories")
_SECONDS = {"m": 60, "h": 3600, "d": 86400, "w": 604800}

From = Annotated[str | None, About(f"Only from {', '.join(get_args(Source))}.", metavar="SOURCE")]
Since = Annotated[str | None, About("Such as 90m, 12h, 7d or 2031-04-05.", metavar="WHEN")]
Of = Annotated[str | None, About("Only this session's: an id, or `last`.", metavar="ID")]
Everywhere = Annotated[bool, About("From every project.", flag="--all")]


@operation({"read"}, looks_at_record=True)
def trajectories(
    context: Context,
    id: Annotated[
        str | None, About("Show this one: an id, a unique prefix, or `last`.", positional=True)
    ] = None,
    source: From = None,
    since: Since = None,
    session: Of = None,
    everywhere: Everywhere = False,
    failed: Annotated[bool, About("Only those with a failure in them.")] = False,
    limit: Annotated[int, About("The latest this many.", metavar="N")] = 50,
) -> Any:
    if limit < 1:
        raise _invalid("--limit must be at least 1.", "Try --limit 50.")
    every = _chosen(context, source, since, session, everywhere)
    found = sorted((it for it in every if it.failures or not failed), key=lambda it: it.time)
    if id is None:
        return [*map(_in_brief, found[-limit:])]
    found = found[-1:] if id == "last" else [it for it in found if id and it.id.startswith(id)]
    if len(found) != 1:
        code, fault = ("ambiguous", "more than one") if found else ("not_found", "no")
        message = f"'{id}' names {fault} trajectory."
        raise InputError(f"carl.trace.{code}", message, "See `carl trace trajectories`.")
    return mask_all(found[0].to_dict())


def _export_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    if arguments["output"]:
        yield Use("write", _place(context, arguments["output"]))
    if arguments["upload"]:
        yield from (Use("network", host=hub_host()), Use("publish", host=hub_host()))


@operation(_export_effects)
def export(
    context: Context,
    repo: Annotated[
        str | None, About("For --upload: OWNER/NAME. By default your carl-traces.", positional=True)
    ] = None,
    format: Annotated[str, About(f"{', '.join(FORMATS)}.", metavar="FORMAT")] = "sft",
    output: Annotated[str | None, About("Write here, and not to stdout.", metavar="FILE")] = None,
    force: Annotated[bool, About("Replace the output file if it exists.")] = False,
    upload: Annotated[bool, About("Add the rows to a private dataset on the Hub.")] = False,
    mark: Annotated[
        bool, About("Mark the rows as model-written, so that none is ever held out.")
    ] = False,
    no_tools: Annotated[
        bool, About("Only talk with no calls in it, for a model whose template has no tools.")
    ] = False,
    source: From = None,
    since: Since = None,
    session: Of = None,
    everywhere: Everywhere = False,
) -> Spool | dict[str, Any]:
    """Secrets, personal data and your home folder's path are replaced."""
    if format not in FORMATS:
        raise _invalid(f"There is no format '{format}'.", f"Choose from {', '.join(FORMATS)}.")
    if repo is not None and not upload:
        raise _invalid(f"'{repo}' is taken for a Hub dataset.", "Add --upload, or use --output.")
    path = _room_for(_place(context, output), force) if output else None
    found = [*_chosen(context, source, since, session, everywhere)]
    if no_tools:
        found = [replace(each, tools=()) for each in found if not _has_calls(each)]
    rows, left_out = _rows(context, found, format, mark)
    hub = None
    if upload:
        require_extra("data")
        from carl.agent.trajectories.uploading import Traces

        hub = Traces(repo)
    if not (path or hub):
        for reason, count in left_out.items():
            context.emit(Event("info", f"Left out {count}: {reason}."))
        return Spool(map(to_json, rows))
    # The upload is first: if it fails, the very same command can be given again.
    uploaded = hub.add(format, rows) if hub else None
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, "".join(to_json(row) + "\n" for row in rows))
    counted = {"format": format, "trajectories": len(found), "rows": len(rows)}
    return counted | {"left_out": left_out, "output": path and str(path), "upload": uploaded}


def _rows(
    context: Context, found: list[Trajectory], format: str, mark: bool
) -> tuple[list[dict[str, Any]], dict[str, int]]:
    from carl.agent.trajectories import pairing, redacting, rows

    def clean() -> Iterator[Trajectory]:
        for each in found:
            context.poll()
            yield redacting.redacted(each)

    if not found:
        hint = "Chats and sticky notes leave them. Loosen the filters, or add --all."
        raise CarlError("carl.trace.nothing_to_export", "There is no such trajectory.", hint)
    if format == "trajectories":
        return [each.to_dict() for each in clean()], {}
    writing, as_rows = rows.Writing(mark), rows.sft if format == "sft" else pairing.preference
    if written := [*writing.distinct(as_rows(clean(), writing))]:
        return written, dict(writing.left_out)
    why = "".join(f" Left out {count}: {reason}." for reason, count in writing.left_out.items())
    raise CarlError(
        "carl.trace.nothing_to_export",
        f"No {format} row can be made of these trajectories ({len(found)}).{why}",
        "SFT rows are made only of work that succeeded." if format == "sft" else pairing.NONE,
    )


def _chosen(
    context: Context, source: str | None, since: str | None, session: str | None, everywhere: bool
) -> Iterator[Trajectory]:
    if source not in (None, *get_args(Source)):
        hint = f"Choose from {', '.join(get_args(Source))}."
        raise _invalid(f"There is no source '{source}'.", hint)
    id = None if session is None else _session_named(context, session)
    project = None if everywhere or id else trust.folder_of(context.cwd)
    found = reading.recorded(project, context.warn_of, None if since is None else _time_of(since))
    return (it for it in found if source in (None, it.source) and id in (None, it.session))


def _session_named(context: Context, reference: str) -> str:
    """An MCP connection has no log of messages, so only its trajectories know it."""
    try:
        return sessions.find(reference, context.cwd, context.warn_of)
    except InputError as error:
        known = {each.session for each in closings.kept(None) if each.source == "mcp"}
        found = [each for each in known if reference and each.startswith(reference)]
        if error.code != "carl.session.not_found" or len(found) != 1:
            raise
        return found[0]


def _has_calls(it: Trajectory) -> bool:
    earlier = (each for part in (it.history, *it.compactions.values()) for each in part)
    return bool(it.decisions) or any(each.calls for each in earlier)


def _time_of(when: str) -> float:
    if ago := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mhdw])", when.strip()):
        return time.time() - float(ago[1]) * _SECONDS[ago[2]]
    try:
        if re.fullmatch(r"\d{9,}(\.\d+)?", when) and math.isfinite(float(when)):
            return float(when)
        return datetime.fromisoformat(when.strip()).timestamp()
    except (ValueError, OverflowError) as error:
        hint = "Give 90m, 12h, 7d, a date such as 2031-04-05, or a Unix time."
        raise _invalid(f"--since can't be '{when}'.", hint) from error


def _place(context: Context, output: str) -> Path:
    return real(context.cwd / Path(output).expanduser())


def _room_for(path: Path, force: bool) -> Path:
    if path.exists() and not path.is_file():
        raise _invalid(f"--output {path} is not a file.", "Give a file's name.")
    if path.suffix not in (".jsonl", ".json", ".ndjson"):
        raise _invalid(f"--output {path} would hold JSON Lines.", "End its name in .jsonl.")
    if path.exists() and not force:
        hint = "Give another name, or pass --force to replace it."
        raise _invalid(f"--output {path} exists already.", hint)
    return path


def _in_brief(it: Trajectory) -> dict[str, Any]:
    keys = ("id", "source", "project", "session", "actor", "time", "model", "succeeded")
    asked = it.request or ", ".join(each.call.name for each in it.decisions)
    about = {"request": excerpt(asked, 200), "calls": len(it.decisions), "failures": [*it.failures]}
    return {key: getattr(it, key) for key in keys} | about


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
