"""Failures to read a model or an adapter, as errors that say what to do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

from carl_core.errors import CarlError, InputError
from carl_core.redaction import excerpt

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# On import, it asks for a kernel that serves only the repacking that `loading` turns off.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


@contextmanager
def reading(name: str, kind: str = "model") -> Iterator[None]:
    try:
        yield
    except (CarlError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # A missing or damaged file comes out of these libraries as nearly any kind of exception.
        cause = excerpt(" ".join(str(error).split()), 400)
        raise InputError(
            f"carl.{kind}.unavailable",
            f"Can't load the {kind} '{name}': {cause}",
            f"Give the Hub id or the folder of a causal language {kind}. The first use of a Hub id "
            "needs the network, and a gated or private one needs `hf auth login`.",
        ) from error
