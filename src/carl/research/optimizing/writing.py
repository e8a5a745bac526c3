"""The faster config, as a new file beside the user's own, with its comments."""

from pathlib import Path
from typing import Any

from carl.agent.hypotheses.writing import text_of, unused_name, write
from carl.runtime.access.places import Places, project_of
from carl.runtime.operation import Context, Use
from carl.runtime.yaml_file import parse_yaml
from carl.train.config import load_config, portable
from carl.train.schema import Config
from carl_core.errors import CarlError, InputError
from carl_core.paths import real

SUFFIX = ".optimized"


def destination(source: Path | None, context: Context) -> Path:
    """In the project's root, if the source lies elsewhere or among CARL's own records."""
    root = project_of(context)
    beside = source and Places(root).of(source) == "project"
    folder = real(source).parent if source and beside else root
    return folder / f"{source.stem.removesuffix(SUFFIX) if source else 'carl'}{SUFFIX}.yaml"


def write_config(config: Config, source: Path | None, heading: str, context: Context) -> Path:
    """It never replaces a file."""
    usual, root = destination(source, context), project_of(context)
    folder = usual.parent
    try:
        text = _with_comments(config, source, folder, root) if source else None
    except (InputError, OSError) as error:
        message = f"The new config has none of {source}'s comments: {error}"
        context.warn_of(CarlError("carl.optimize.comments", message))
        text = None
    text = f"# {heading}\n{text or text_of(config, folder, root)}"
    file = unused_name(folder, usual.stem, text)
    context.require(Use("write", file))
    write(file, text, force=False)
    return file


def _with_comments(config: Config, source: Path, folder: Path, root: Path) -> str:
    from carl.research.commented import edited

    def stated(config: Config) -> Any:
        return portable(config.model_dump(mode="json", exclude_unset=True), folder, root)

    try:
        before = stated(load_config(source, [], folder)) if real(source).parent == folder else {}
    except InputError:
        # It is whole only with --set.
        before = {}
    text = edited(source, lambda held: _bring(held or {}, before, stated(config)))
    blocks = parse_yaml(text, "the new config").value or {}
    again = load_config(None, [(name, each, name) for name, each in blocks.items()], folder)
    if again.model_dump() != config.model_dump():
        raise InputError("carl.config.invalid", "edited in place, it would mean something else.")
    return text


def _bring(held: Any, before: Any, after: Any) -> None:
    """Make in the file's own values just the changes that lead from `before` to `after`."""
    for key in before.keys() - after.keys():
        held.pop(key, None)
    for key, value in after.items():
        old, own = before.get(key), held.get(key)
        if key in before and old == value:
            continue
        if isinstance(own, dict) and isinstance(value, dict):
            _bring(own, old or {}, value)
        elif key == "stages" and own and old and value and len(own) == len(old) == len(value):
            for each in zip(own, old, value, strict=True):
                _bring(*each)
        elif value != {} or key in held:
            held[key] = value
