"""What it takes to read a dataset, a model or a run, for an operation to declare."""

import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlparse

from carl.runtime import registry
from carl.runtime.operation import UNCONFINED, Context, Use
from carl.runtime.project import user_state


def hub_host() -> str:
    return urlparse(os.environ.get("HF_ENDPOINT") or "").hostname or "huggingface.co"


def reading(*sources: str | Path | None) -> Iterator[Use]:
    """Each is an absolute path, or the name of something on the Hub."""
    for path in map(Path, filter(None, sources)):
        if not path.is_absolute():
            yield Use("network", host=hub_host())
            # Hugging Face's libraries try a model's name as a folder first.
            if not os.path.lexists(path):
                continue
        yield Use("read", path.absolute())
        yield from (Use("read", each) for each in _ways_out(path.absolute()))


def _ways_out(folder: Path) -> Iterator[Path]:
    """What else is read with a folder. Readers skip hidden names, and enter no linked folder."""
    state = os.path.realpath(user_state())
    for parent, folders, files in os.walk(folder):
        if os.path.realpath(parent) == state:
            yield Path(state)
        folders[:] = [name for name in folders if not name.startswith(".")]
        visible = (Path(parent, name) for name in [*folders, *files] if not name.startswith("."))
        yield from filter(os.path.islink, visible)


def running(file: Path) -> Iterator[Use]:
    """A Python file of the user's, which is imported into this very process."""
    yield from (Use("read", file), Use("exec", file), UNCONFINED)


def of_run(context: Context, reference: str, *, trained: bool = False) -> Use:
    run = registry.find(context.cwd, reference, lambda damage: None, trained=trained)
    return Use("read", run.path)


def of_model(context: Context, reference: str) -> Iterator[Use]:
    from carl.runtime.models import find_model, names_a_run, started_from

    folder = context.cwd / Path(reference).expanduser()
    if reference != "last" and folder.is_dir():
        yield from reading(folder)
    elif names_a_run(reference):
        yield of_run(context, reference, trained=True)
    elif reference[0] in "./~":
        yield Use("read", folder)
    source = find_model(context.cwd, reference, lambda damage: None)
    yield from reading(source.base, source.adapter)
    if source.run:
        start = started_from(source.run)
        yield from (Use("read", source.run.path), *reading(start.base, start.adapter))
