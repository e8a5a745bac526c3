"""CARL: a terminal workbench for post-training language models."""

from carl.runtime.gate import call
from carl_core import __version__
from carl_core.errors import CarlError

__all__ = ["CarlError", "__version__", "call"]
