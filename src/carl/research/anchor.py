"""A config that is held fixed, and that config with overrides."""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carl.runtime.validation import invalid
from carl.train import defaults
from carl.train.config import SHORTHANDS, load_config, portable
from carl.train.keys import Keys, keys_of
from carl.train.schema import Config

Overrides = Mapping[str, Any]
"""Dotted keys and their values. `x3` is three times the value that the key has."""

_FACTOR = re.compile(r"[x\N{MULTIPLICATION SIGN}](\d*\.?\d+)")
_TEXTS = ("system_prompt", "columns", "base", "revision", "targets", "name")
_LENGTHS = ("steps", "epochs")


@dataclass(frozen=True)
class Anchor:
    values: dict[str, Any]
    """As `freezing.freeze` gives them. Paths are relative to `root`."""
    root: Path
    train_rows: int
    """Some defaults follow from this, and must be known where the data is not."""
    origin: str

    def config(self, *layers: Overrides, origin: str = "--set", cwd: Path | None = None) -> Config:
        """Each layer lies over those before it. Its paths are relative to `cwd`, or to the root."""
        folder = cwd or self.root
        values = self.values
        if folder != self.root:
            values = self.config().model_dump(mode="json", exclude_unset=True)
        given = [(name, deepcopy(block), self.origin) for name, block in values.items()]
        for layer in layers:
            expanded = self._expanded(layer, load_config(None, deepcopy(given), folder), origin)
            given += [(key, deepcopy(value), origin) for key, value in expanded.items()]
        return load_config(None, given, folder)

    def keys(self, config: Config) -> Keys:
        return effective_keys(config, self.root, self.train_rows)

    def spelt_out(
        self, overrides: Overrides, cwd: Path | None = None, origin: str = "--set"
    ) -> dict[str, Any]:
        """For a file: factors worked out, values of their own type, and paths from the root."""
        changed = self.config(overrides, origin=origin, cwd=cwd)
        config = changed.model_dump(mode="json", exclude_unset=True)
        expanded = self._expanded(overrides, self.config(), origin)
        return {
            key: portable(_at(config, key, given), self.root, self.root, key)
            for key, given in expanded.items()
        }

    def _expanded(self, overrides: Overrides, under: Config, origin: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in _dotted(overrides):
            factor = _FACTOR.fullmatch(value) if isinstance(value, str) else None
            if factor and not any(name in key for name in _TEXTS):
                found |= _scaled(self.keys(under), key, float(factor[1]), origin)
            else:
                found[key] = value
        return found


def effective_keys(config: Config, root: Path, train_rows: int) -> Keys:
    """Those of the four families that take effect, with the defaults filled in."""
    config = config.model_copy(deep=True)
    config.training.method = config.training.method or "sft"
    stages = defaults.stages_of(config)
    for stage in stages:
        defaults.fill_controls(stage, train_rows, lora=config.model.lora is not None)
    keys = keys_of(config, stages)
    if config.training.token_budget:
        keys["training.token_budget"] = config.training.token_budget
    found: Keys = portable(keys, root, root)
    return found


def places_of(keys: Keys, key: str) -> Keys:
    """The key itself or, in a cascade, that key of each stage. Steps and epochs are one key."""
    above, _, name = key.rpartition(".")
    pattern = re.sub(r"^training\b", r"training(\\.stages\\.\\d+)?", re.escape(above))
    names = "|".join(_LENGTHS) if name in _LENGTHS else re.escape(name)
    return {at: value for at, value in keys.items() if re.fullmatch(rf"{pattern}\.({names})", at)}


def canonical(value: Any) -> Any:
    """The same for every spelling of a value, be it typed or still a file's text."""
    if isinstance(value, Mapping):
        return {key: canonical(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(each) for each in value]
    if value is None or str(value).lower() in ("true", "false"):
        return value if value is None else str(value).lower()
    try:
        return repr(float(value))
    except ValueError:
        return str(value)


def _dotted(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    """`training: {steps: 5}` means that one key, and not a new block with nothing else in it."""
    for key, value in overrides.items():
        if isinstance(value, Mapping) and (key == "model.lora" or "." not in key) and value:
            yield from _dotted({f"{key}.{name}": each for name, each in value.items()})
        else:
            yield key, value


def _scaled(keys: Keys, key: str, factor: float, origin: str) -> Keys:
    found = {at: it for at, it in places_of(keys, key).items() if type(it) in (int, float)}
    if not found:
        raise invalid(
            f"{origin}: {key} has no number in this training for x{factor:g} to multiply.",
            "Give the value itself, or check that the anchor's method uses this key.",
        )
    if key.startswith("training.coherence.") and len({*found.values()}) == 1:
        # In a stage, it would start a block of its own, and lose the shared one's other keys.
        found = {key: next(iter(found.values()))}
    return {
        at: max(1, round(value * factor)) if type(value) is int else float(f"{value * factor:.3g}")
        for at, value in found.items()
    }


def _at(config: Any, key: str, given: Any) -> Any:
    for part in key.split("."):
        if isinstance(config, list):
            config = config[int(part)]
        elif isinstance(config, dict) and part in config:
            config = config[part]
        else:
            return given
    shorthand = SHORTHANDS.get(key.rpartition(".")[2])
    return config[shorthand] if isinstance(config, dict) and [*config] == [shorthand] else config
