"""The cases. A feature with an effect adds its own, in a module of this package."""

from collections.abc import Sequence
from fnmatch import filter as matching
from importlib import import_module
from pkgutil import iter_modules

from carl.probe.scene import CASES
from carl_core.errors import InputError, nearest


def selected(patterns: Sequence[str]) -> list[str]:
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    for pattern in patterns:
        if not matching(CASES, pattern):
            raise InputError(
                "carl.usage.invalid",
                f"There is no case '{pattern}'.",
                f"Did you mean '{nearest(pattern, CASES, cutoff=0)}'?",
            )
    return sorted({name for pattern in patterns or ["*"] for name in matching(CASES, pattern)})
