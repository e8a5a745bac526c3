"""CARL: a terminal workbench for post-training language models."""

from typing import TYPE_CHECKING

from carl.runtime import command_session as _command_session
from carl_core import __version__
from carl_core.errors import CarlError

# Not at the first call: a program may start its workers before it makes one.
_command_session.export()

if TYPE_CHECKING:
    from carl.engine.callback import CoherenceCallback as CoherenceCallback
    from carl.runtime.confirming import confirm_payments
    from carl.runtime.gate import call
else:

    def __getattr__(name: str) -> object:
        # Late, so that the command can hold back a Ctrl-C while the gate is imported.
        if name == "confirm_payments":
            from carl.runtime.confirming import confirm_payments

            return confirm_payments
        if name == "CoherenceCallback":
            from carl.runtime.extras import require_extra

            require_extra("train")
            from carl.engine.callback import CoherenceCallback

            return CoherenceCallback
        if name != "call":
            raise AttributeError(f"module 'carl' has no attribute '{name}'")
        from carl.runtime.gate import call

        return call


# Without CoherenceCallback, or `from carl import *` would need torch.
__all__ = ["CarlError", "__version__", "call", "confirm_payments"]
