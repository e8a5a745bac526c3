"""What a word on the command line names: a run, a file, a trainer's folder or a Trackio project."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from carl.data.readers.streams import open_bytes
from carl.evals.observing import logs, own, trackio_store
from carl.evals.observing.history import History
from carl.runtime import registry
from carl.runtime.operation import Context, Use
from carl.runtime.runs import CONFIG, HISTORY, RECORD, Run
from carl_core.errors import InputError

STATE = "trainer_state.json"
TRACKIO = "trackio:"
_WHAT_IT_TAKES = (
    "Give a run (see `carl run list`), a trainer_state.json or its folder, a JSON Lines log, "
    "or trackio:PROJECT."
)
Allow = Callable[[Use], None]


@dataclass(frozen=True)
class Source:
    path: Path
    files: tuple[Path, ...]
    """All that is read, and so all that can change."""
    read: Callable[[logs.Poll], History]
    run: Run | None = None

    def stamp(self) -> list[tuple[Path, int, int]]:
        found = ((file, file.stat()) for file in self.files if file.exists())
        return [(file, it.st_size, it.st_mtime_ns) for file, it in found]


def first_use(context: Context, reference: str) -> Use:
    """Of the place that is named. What lies within it is found only once that is allowed."""
    return Use("read", _place(context, reference))


def find(context: Context, reference: str, run: str | None) -> Source:
    place = _place(context, reference)
    context.require(Use("read", place))
    source = _within(place, reference, run, context.require)
    for file in source.files:
        context.require(Use("read", file))
    return source


def _place(context: Context, reference: str) -> Path:
    if not reference.strip():
        raise InputError("carl.usage.invalid", "The source is empty.", _WHAT_IT_TAKES)
    if reference.startswith(TRACKIO):
        return trackio_store.database(reference.removeprefix(TRACKIO))
    if re.match(r"\w\w+://", reference):
        message = "CARL observes what is on this machine, and fetches nothing."
        raise InputError("carl.observe.not_found", message, "Download the log, and give its path.")
    path = context.cwd / Path(reference).expanduser()
    if reference != "last" and (re.search("[/~]|^[.]", reference) or os.path.lexists(path)):
        return path
    try:
        return registry.find(context.cwd, reference, lambda damage: None, trained=True).path
    except InputError as error:
        if reference == "last" or error.code != "carl.run.not_found":
            raise
        if (project := trackio_store.database(reference)).exists():
            return project
        message = f"There is no run, file or Trackio project called '{reference}'."
        raise InputError("carl.observe.not_found", message, _WHAT_IT_TAKES) from error


def _within(place: Path, reference: str, run: str | None, allow: Allow) -> Source:
    if reference.startswith(TRACKIO):
        return _project(place, run)
    if not place.exists():
        raise InputError("carl.observe.not_found", f"{place} does not exist.", _WHAT_IT_TAKES)
    record, config, history, state = (
        (place / name).is_file() for name in (RECORD, CONFIG, HISTORY, STATE)
    )
    if record and (config or history) and not state:
        _refuse_run(run)
        files = tuple(place / name for name in own.FILES)
        ours = Run(place.resolve())
        return Source(place, files, lambda poll: own.read(ours, poll), ours)
    file = _log_in(place) if place.is_dir() else place
    allow(Use("read", file))
    if not file.is_file():
        raise logs.unreadable(f"{file} is not a plain file.", "Save the log to a file first.")
    with open_bytes(file, str(file)) as raw:
        if raw.read(15) == b"SQLite format 3":
            return _project(file, run)
    _refuse_run(run)
    name = reference if file == place else str(Path(reference, file.relative_to(place)))
    return Source(file, (file,), lambda poll: logs.read(file, name, poll))


def _project(file: Path, run: str | None) -> Source:
    waiting = trackio_store.fragments(file)
    files = (file, Path(f"{file}-wal"), *waiting)
    return Source(file, files, lambda poll: trackio_store.read(file, waiting, run, poll))


def _log_in(folder: Path) -> Path:
    """Each checkpoint has the whole history so far, so the latest is enough."""
    saved = [
        (int(number[1]), file)
        for file in folder.glob(f"checkpoint-*/{STATE}")
        if (number := re.fullmatch("checkpoint-([0-9]+)", file.parent.name))
    ]
    latest = max(saved)[1] if saved else None
    if (top := folder / STATE).exists():
        # Training that was resumed has gone past the state that it once ended with.
        return latest if latest and latest.stat().st_mtime > top.stat().st_mtime + 60 else top
    if latest:
        return latest
    others = sorted([*folder.glob("*.jsonl"), *folder.glob("*.db")])
    if len(others) == 1:
        return others[0]
    names = ", ".join(each.name for each in others[:10])
    raise InputError(
        "carl.observe.not_found",
        f"{folder} holds no {STATE}, and {'several logs' if others else 'no log'}.",
        f"Name one of: {names}." if others else "A trainer writes it with its first checkpoint.",
    )


def _refuse_run(run: str | None) -> None:
    if run is not None:
        raise InputError(
            "carl.usage.invalid",
            "--run chooses among the runs of a Trackio project, and this is none.",
            "For one of CARL's runs, use `carl observe RUN`.",
        )
