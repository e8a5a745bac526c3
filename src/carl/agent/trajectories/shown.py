"""The system text and tools of a turn. They are in the session's folder, and go with it."""

import json
from collections.abc import Sequence
from pathlib import Path

from carl.agent import sessions
from carl.llm.types import Tool
from carl_core.errors import CarlError
from carl_core.files import to_json, write_private
from carl_core.hashing import hash_value
from carl_core.redaction import mask


def keep(session: str, system: str, tools: Sequence[Tool]) -> str:
    """Returns their hash. Turns that were shown the same share one file."""
    stored = {"format": sessions.FORMAT, "system": mask(system), "tools": [*map(vars, tools)]}
    digest = hash_value(stored)[:16]
    if not (file := _file(session, digest)).exists():
        write_private(file, to_json(stored))
    return digest


def read(
    session: str, digest: str | None, on_damage: sessions.OnDamage
) -> tuple[str, tuple[Tool, ...]]:
    if not digest:
        return "", ()
    try:
        stored = json.loads((file := _file(session, digest)).read_bytes())
        return str(stored["system"]), tuple(Tool(**each) for each in stored["tools"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        fault = f"Can't read {file} ({type(error).__name__})."
        on_damage(CarlError(sessions.DAMAGED, fault, "Its turn has no system text or tools."))
        return "", ()


def _file(session: str, digest: str) -> Path:
    return sessions.folder_of(session) / f"shown-{digest}.json"
