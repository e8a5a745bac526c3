"""A config that no longer holds the prompt that was deployed to it.

Only a deployment changes what is served, or whoever may write the file would need no approval.
"""

from functools import lru_cache
from pathlib import Path

from carl.runtime.deployments.table import Deployment
from carl.runtime.yaml_file import read_yaml
from carl_core.errors import CarlError, InputError

BLOCK, KEY = "preprocessing", "system_prompt"


def notice_of(it: Deployment) -> CarlError | None:
    if it.status != "live" or not it.file or _prompt_in(Path(it.file)) in (None, it.text):
        return None
    return CarlError(
        "carl.evolve.edited",
        f"The system prompt in {it.file} has been edited, but `carl serve` and `carl infer` "
        f"still use the one that evolution {it.evolution} deployed.",
        f"`carl evolve rollback {it.evolution}` ends that deployment, and keeps your edit.",
    )


def _prompt_in(file: Path) -> str | None:
    """None if there is no telling. Whatever needs that config says what is wrong with it."""
    try:
        seen = file.stat()
        return _read(file, seen.st_mtime_ns, seen.st_size) if file.is_file() else None
    except (OSError, InputError):
        return None


@lru_cache(maxsize=64)
def _read(file: Path, *version: int) -> str | None:
    """A server asks often."""
    values = read_yaml(file).value
    block = (values.get(BLOCK) or {}) if isinstance(values, dict) else None
    return str(block.get(KEY) or "") if isinstance(block, dict) else None
