"""The files of each format."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from carl.engine.adapters import BASE_RECORD, adapter_settings
from carl.engine.export import weights
from carl.engine.export.conversation import Conversation, greedy
from carl.engine.export.types import Messages
from carl.runtime.models import ADAPTER_CONFIG
from carl.ship import llama_cpp, modelfile
from carl.ship.choices import Choices
from carl_core.files import write_json, write_text

# PEFT's own README is left behind: it is an empty form that names the base's path.
ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", BASE_RECORD)
Warn = Callable[[str, str], None]


class Writer:
    def __init__(self, choices: Choices, conversation: Conversation, warn: Warn) -> None:
        """Refuses what can't be written, before any weights are read."""
        self._choices, self._conversation, self._warn = choices, conversation, warn
        self.file = f"{choices.name}.{choices.precision}.gguf"
        self.context: int | None = None
        """Up to how many tokens the format computes as transformers does, if it has a limit."""
        if choices.format != "adapter":
            weights.check_mergeable(choices.source)
            if choices.source.adapter:
                adapter_settings(choices.source.adapter)
        if choices.format == "gguf":
            from carl.engine.export.gguf_layout import layout_of
            from carl.engine.export.gguf_vocabulary import Vocabulary

            self._layout = layout_of(weights.read_config(choices.source))
            self._vocabulary = Vocabulary(conversation)
            self.context = self._layout.short_context

    def write(self, folder: Path, placement: weights.Placement) -> None:
        choices = self._choices
        if choices.format == "gguf":
            self._write_gguf(folder / self.file, placement)
            self._write_modelfile(folder / modelfile.NAME)
            return
        if choices.format == "merged":
            model = weights.merged(choices.source, placement)
            weights.save(model, folder, str(choices.precision), greedy(self._conversation.stop_ids))
        else:
            for name in ADAPTER_FILES:
                if (file := Path(str(choices.source.adapter), name)).is_file():
                    shutil.copyfile(file, folder / name)
            settings = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
            # The commit that it was trained on, since a Hub model's main branch moves.
            base = {"base_model_name_or_path": choices.source.base}
            write_json(
                folder / ADAPTER_CONFIG, settings | base | {"revision": choices.source.revision}
            )
        self._conversation.save(folder)

    def _write_gguf(self, file: Path, placement: weights.Placement) -> None:
        from carl.engine.export import gguf_file

        choices, layout = self._choices, self._layout
        model, precision = weights.merged(choices.source, placement), str(choices.precision)
        if layout.context < layout.config.max_position_embeddings:
            self._warn(
                "carl.export.short_context",
                f"The context is set to {layout.context} tokens: llama.cpp has no sliding window "
                "for this architecture, and would compute longer ones differently.",
            )
        if not choices.quantizer:
            gguf_file.write(model, layout, self._vocabulary, file, precision)
            return
        whole = file.with_suffix(".whole")
        gguf_file.write(model, layout, self._vocabulary, whole, "f16")
        del model
        llama_cpp.quantize(choices.quantizer, whole, file, precision)
        whole.unlink()

    def _write_modelfile(self, path: Path) -> None:
        conversation, bos = self._conversation, self._conversation.bos

        def render(messages: Messages) -> str:
            # Ollama adds BOS itself.
            return conversation.render(messages).removeprefix(bos)

        code = "carl.export.ollama_template"
        if not (frame := modelfile.frame_of(render)):
            self._warn(code, "No Modelfile was written: this chat template rewrites messages.")
            return
        if not modelfile.is_exact(frame, render):
            self._warn(
                code,
                "The Modelfile's template is exact for one question, but lays out longer "
                "conversations differently from the model's own.",
            )
        system_prompt = self._choices.source.system_prompt
        write_text(
            path, modelfile.compose(self.file, frame, system_prompt, conversation.stop_texts)
        )


def hub_id(base: str) -> str | None:
    """Also for a folder in the Hub's cache."""
    if cached := re.search(r"/models--([^/]+)/snapshots/[^/]+$", base):
        return cached[1].replace("--", "/")
    return None if Path(base).is_absolute() else base


def forget_local_paths(folder: Path) -> None:
    """Libraries note where they loaded from. Elsewhere that is no use, and it names the user."""

    def portable(key: str, value: object) -> object:
        if isinstance(value, dict):
            return {name: portable(name, each) for name, each in value.items()}
        if isinstance(value, str) and key.endswith(("path", "_file", "_dir")):
            return hub_id(value) or (value and Path(value).name)
        return value

    for file in folder.glob("*config.json"):
        settings = json.loads(file.read_text(encoding="utf-8"))
        if (cleaned := portable("", settings)) != settings:
            write_text(file, json.dumps(cleaned, indent=2) + "\n")
