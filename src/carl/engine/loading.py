"""Reading tokenizers, models and adapters, from the Hub or a folder."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from carl.engine.types import Lora, ModelSpec
from carl_core.errors import CarlError, InputError

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@contextmanager
def reading(name: str, kind: str = "model") -> Iterator[None]:
    try:
        yield
    except (CarlError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # A missing or damaged file comes out of these libraries as nearly any kind of exception.
        cause = " ".join(str(error).split())[:400]
        raise InputError(
            f"carl.{kind}.unavailable",
            f"Can't load the {kind} '{name}': {cause}",
            f"Give the Hub id or the folder of a causal language {kind}. The first use of a Hub id "
            "needs the network, and a gated or private one needs `hf auth login`.",
        ) from error


def load_model(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> tuple[Any, Any]:
    """The transformers model, and whatever saves its trained weights: PEFT's wrapper, or itself."""
    with reading(spec.base):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            spec.base, revision=spec.revision, dtype=dtype, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            "carl.model.incomplete",
            f"'{spec.base}' has no weights for {missing[0]} and {len(missing) - 1} more.",
            "Give a complete causal language model.",
        )
    # Before the move, so that a seed gives the same starting adapter on every device.
    torch.manual_seed(spec.seed)
    saver = model
    if spec.start_adapter:
        saver = _load_adapter(model, spec.start_adapter)
        if spec.lora is None and spec.trainable:
            saver = model = saver.merge_and_unload().requires_grad_()
    elif spec.lora:
        saver = _add_adapter(model, spec.lora, spec.revision)
    if not spec.trainable:
        model.requires_grad_(False)
    return model.to(device).eval(), saver


def hub_commit(spec: ModelSpec) -> str | None:
    """The commit that was loaded, which names its folder in the Hub's cache."""
    if Path(spec.base).is_dir():
        return None
    cached = transformers.utils.cached_file(
        spec.base, "config.json", revision=spec.revision, local_files_only=True
    )
    return Path(cached).parent.name


def adapter_settings(adapter: str) -> Lora:
    with reading(adapter, "adapter"):
        config = peft.PeftConfig.from_pretrained(adapter)
    if not isinstance(config, peft.LoraConfig):
        raise InputError(
            "carl.adapter.mismatch", f"'{adapter}' is not a LoRA adapter.", "Give one that is."
        )
    return Lora(config.r, config.lora_alpha, config.lora_dropout)


def _add_adapter(model: Any, lora: Lora, revision: str | None) -> Any:
    names = [name for name, _ in model.named_modules()]
    for target in lora.targets or ():
        if not any(name == target or name.endswith(f".{target}") for name in names):
            raise _bad_targets(model, f"the model has no layer '{target}'")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=list(lora.targets) if lora.targets else "all-linear",
        exclude_modules=None if lora.targets else _unadaptable(model),
        fan_in_fan_out=any(type(module).__name__ == "Conv1D" for module in model.modules()),
    )
    try:
        return peft.get_peft_model(model, config, revision=revision)
    except ValueError as error:
        raise _bad_targets(model, " ".join(str(error).split())[:300]) from error


def _unadaptable(model: Any) -> list[str] | None:
    """Layers that are linear in name only: routers, grouped ones, those inside Mamba's kernel."""
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        if name.endswith(("mixer.out_proj", "mamba.out_proj"))
        or any(word in type(module).__name__ for word in ("Router", "Grouped"))
    ]
    return names or None


def _bad_targets(model: Any, cause: str) -> InputError:
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    layers = {name.rpartition(".")[2] for name, m in model.named_modules() if isinstance(m, kinds)}
    return InputError(
        "carl.config.invalid",
        f"model.lora.targets: {cause}.",
        f"Choose from {', '.join(sorted(layers))}; or set model.lora to null to train all weights.",
    )


def _load_adapter(model: Any, adapter: str) -> Any:
    with reading(adapter, "adapter"), warnings.catch_warnings():
        # PEFT only warns of this; the comparison below makes it an error.
        warnings.filterwarnings("ignore", ".*Found (missing|unexpected) adapter keys")
        wrapped = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
        stored = peft.load_peft_weights(adapter, device="cpu").keys()
    wanted = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False).keys()
    if strays := sorted(key for key in stored ^ wanted if "lora_" in key):
        raise InputError(
            "carl.adapter.mismatch",
            f"'{adapter}' doesn't fit this model: {len(strays)} weights, such as {strays[0]}, "
            "are in only one of them.",
            "Set model.base to the model that the adapter was trained on.",
        )
    return wrapped
