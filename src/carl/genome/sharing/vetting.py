"""What may pass between peers: data of its kind, and nothing that loading it would run."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from carl.genome.sources import (
    DEPLOYMENT_FILE,
    HEAD_FILE,
    LONGEST_TEXT,
    TEXT_FILE,
    WEIGHTS,
    may_be_pickle,
)
from carl.runtime.models import ADAPTER_CONFIG
from carl_core import eml
from carl_core.errors import CarlError, Refused
from carl_core.redaction import excerpt

LARGEST_JSON = 16 << 20
HIGHEST_RANK = 8192
_OF_ADAPTERS = (".safetensors", ".json", ".jinja", ".txt", ".md", ".model", ".tiktoken")
_NEEDED: dict[str, set[str]] = {
    "adapter": {ADAPTER_CONFIG, WEIGHTS},
    "skill": {"SKILL.md"},
    "dataset": set(),
}
# The others change the base's weights as they load, or read a pickle that the config names.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal")


def check_names(kind: str, names: Collection[str], label: str) -> None:
    """It needs only the summary, so it comes before any download."""
    _refuse_any(_in_names(kind, names), label)


def check_files(kind: str, folder: Path, label: str) -> None:
    _refuse_any(_in_files(kind, folder), label)


def lora_in(folder: Path, label: str) -> dict[str, Any]:
    """An adapter's config, which can be judged before its weights are fetched."""
    _refuse_any(_in_lora(folder / ADAPTER_CONFIG), label)
    return dict(_json(folder / ADAPTER_CONFIG))


def _refuse_any(faults: Iterator[str], label: str) -> None:
    try:
        fault = next(faults, None)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, CarlError) as error:
        fault = f"its files are not what its kind has ({error})"
    if fault:
        raise Refused(
            "carl.sharing.unsafe",
            f"{label} can't pass between peers: {excerpt(fault, 300)}.",
            "Only plain data is shared. Its publisher can add it again without that.",
        )


def _in_names(kind: str, names: Collection[str]) -> Iterator[str]:
    needed = _NEEDED.get(kind, {HEAD_FILE if kind == "resonant" else TEXT_FILE})
    yield from (f"it has no {name}" for name in sorted(needed.difference(names)))
    for name in names:
        suffix = PurePosixPath(name).suffix.lower()
        if may_be_pickle(name):
            yield f"{name} may be a pickle, which runs code as it is read"
        belongs = suffix in _OF_ADAPTERS if kind == "adapter" else kind in _NEEDED or name in needed
        if not belongs and (kind, name) != ("prompt", DEPLOYMENT_FILE):
            yield f"{name} doesn't belong in its kind"


def _in_files(kind: str, folder: Path) -> Iterator[str]:
    if kind == "adapter":
        yield from _in_lora(folder / ADAPTER_CONFIG)
        for file in sorted(folder.rglob("*config.json")):
            yield from _in_config(file.name, _json(file))
        for file in sorted(folder.rglob("*.safetensors")):
            yield from _in_weights(file)
    elif kind == "resonant":
        head_in(folder)
    elif kind != "dataset":
        file = folder / ("SKILL.md" if kind == "skill" else TEXT_FILE)
        if file.stat().st_size > LONGEST_TEXT:
            yield f"{file.name} has over {LONGEST_TEXT >> 10} KiB"
        if kind != "skill" and "\0" in file.read_text(encoding="utf-8"):
            yield f"{file.name} is not text"


def head_in(folder: Path) -> eml.Head:
    return eml.decode(bytes.fromhex(_json(folder / HEAD_FILE)["encoding"]))


def _json(file: Path) -> Any:
    if file.stat().st_size > LARGEST_JSON:
        raise ValueError(f"{file.name} has over {LARGEST_JSON >> 20} MiB")
    return json.loads(file.read_text(encoding="utf-8"))


def _in_lora(file: Path) -> Iterator[str]:
    config = _json(file)
    if config["peft_type"] != "LORA":
        yield "it is not a LoRA adapter"
    ranks = [config["r"], *(config.get("rank_pattern") or {}).values()]
    if not all(type(rank) is int and 0 < rank <= HIGHEST_RANK for rank in ranks):
        yield f"its rank is not from 1 to {HIGHEST_RANK:,}"
    if not all(
        isinstance(name, str)
        for key in ("target_modules", "target_parameters")
        for name in config.get(key) or ()
    ):
        yield "its layers are not names"
    library = (config.get("auto_mapping") or {}).get("parent_library", "transformers.models.")
    odd = {key: bool(value) for key, value in config.items() if key.endswith("_config")} | {
        "auto_mapping": not library.startswith("transformers.models."),
        "megatron_core": config.get("megatron_core") not in (None, "megatron.core"),
        "init_lora_weights": config.get("init_lora_weights", True) not in _PLAIN_STARTS,
        "layer_replication": bool(config.get("layer_replication")),
    }
    for key in filter(odd.get, odd):
        yield f"its {ADAPTER_CONFIG} sets {key}, which names code or changes the base"


def _in_config(name: str, config: dict[str, Any]) -> Iterator[str]:
    if config.get("auto_map") or config.get("trust_remote_code"):
        yield f"its {name} names code to run"
    for key, value in config.items():
        if key.endswith(("_file", "_files")) and "/" in str(value):
            yield f"its {name} names a file elsewhere, in {key}"


def _in_weights(file: Path) -> Iterator[str]:
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(length)) if 0 < length <= LARGEST_JSON else {}
    ends = [it["data_offsets"][1] for name, it in header.items() if name != "__metadata__"]
    if not ends or 8 + length + max(ends) != file.stat().st_size:
        yield f"{file.name} is not a safetensors file"
