"""CARL: a terminal workbench for post-training language models. See docs/python.md."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from carl.runtime import command_session as _command_session
from carl_core import __version__
from carl_core.errors import CarlError

# Not at the first call: a program may start its workers before it makes one.
_command_session.export()

if TYPE_CHECKING:
    from carl import hosts as hosts
    from carl.api import compare as compare
    from carl.api import evaluate as evaluate
    from carl.api import measure_coherence as measure_coherence
    from carl.api import train as train
    from carl.engine.callback import CoherenceCallback as CoherenceCallback
    from carl.runtime.confirming import confirm_payments
    from carl.runtime.gate import call
else:
    _HOMES = {
        "call": "carl.runtime.gate",
        "confirm_payments": "carl.runtime.confirming",
        "CoherenceCallback": "carl.engine.callback",
        **dict.fromkeys(("evaluate", "compare", "measure_coherence"), "carl.api"),
    }

    _MODULES = ("train", "hosts")

    def __getattr__(name: str) -> object:
        # Late, so that the command can hold back a Ctrl-C while the gate is imported.
        if name in _MODULES:
            return _import_module(f"carl.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'carl' has no attribute '{name}'")
        if name == "CoherenceCallback":
            _import_module("carl.runtime.extras").require_extra("train")
        return getattr(_import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_MODULES} - {"CoherenceCallback"})


# `from carl import *` must need no torch, and mustn't replace a program's own `train`.
__all__ = ["CarlError", "__version__", "call", "confirm_payments"]
