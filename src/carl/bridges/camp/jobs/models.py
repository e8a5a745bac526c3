"""A model's settings are a member's text too, and the libraries open the paths that they name."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from carl.runtime.models import ADAPTER_CONFIG
from carl.train.managed.references import VOCABULARIES
from carl_core.errors import InputError
from carl_core.redaction import excerpt

LARGEST_SETTINGS = 64 << 20
_NEVER_OPENED = re.compile(
    r"(?:base_model_|_)?name_or_path|special_tokens_map_file|chat_template"
    r"|added_tokens_decoder|\w+_tokens?"
)
_LEAVES = re.compile(r"^[/~].|(?:^|/)\.\.(?:/|$)", re.DOTALL)


def vet(sizes: Mapping[str, int], read: Callable[[str], bytes], *, is_base: bool) -> None:
    """`sizes` has the name of each file in the model's folder."""
    if is_base and ADAPTER_CONFIG in sizes:
        raise InputError(
            "carl.config.invalid",
            "model.base names an adapter, not a whole model.",
            "Give its base as the model, and the adapter as model.start_adapter.",
        )
    if not any(name.endswith(".safetensors") for name in sizes):
        raise _refusal("It has no .safetensors file, and a camp loads no other kind of weights.")
    for name, size in sizes.items():
        if not name.endswith(".json") or name in VOCABULARIES:
            continue
        if size > LARGEST_SETTINGS:
            raise _refusal(f"Its {name} is over 64 MiB.")
        try:
            key = _way_out(json.loads(read(name)), name)
        except (ValueError, RecursionError) as error:
            raise _refusal(f"Its {name} isn't JSON.") from error
        if key is not None:
            raise _refusal(f"In its {name}, '{excerpt(key, 80)}' names a path outside its folder.")


def _way_out(value: Any, key: str, *, is_index: bool = False) -> str | None:
    """The key of the first text that is a path out of the model's folder."""
    if isinstance(value, str):
        is_other = is_index and not value.endswith(".safetensors")
        return key if _LEAVES.search(value) or is_other else None
    is_index = is_index or key == "weight_map"
    if isinstance(value, dict):
        inner = [it for it in value.items() if is_index or not _NEVER_OPENED.fullmatch(it[0])]
    else:
        inner = [(key, each) for each in value] if isinstance(value, list) else []
    found = (_way_out(each, name, is_index=is_index) for name, each in inner)
    return next((each for each in found if each is not None), None)


def _refusal(fault: str) -> InputError:
    hint = "Load it, and save it again with `save_pretrained`."
    return InputError("carl.managed.model_refused", f"The camp won't load the model. {fault}", hint)
