"""Making an export in a folder: write it, then read it back and check it."""

from pathlib import Path
from typing import Any

from carl.engine.export import replay, weights
from carl.engine.export.conversation import Conversation
from carl.engine.export.types import Reference, Unloadable
from carl.engine.opening import open_chat
from carl.runtime.models import started_from
from carl.runtime.operation import Context, Event
from carl.ship import agreement, llama_cpp, probes
from carl.ship.choices import Choices
from carl.ship.destination import FORMAT, RECORD
from carl.ship.writing import Writer, forget_local_paths
from carl_core.errors import InputError
from carl_core.files import write_json


class Builder:
    def __init__(self, choices: Choices, context: Context, device: str) -> None:
        self.warnings: list[dict[str, str]] = []
        self._choices, self._source, self._context = choices, choices.source, context
        self._chat = open_chat(self._source)
        conversation = Conversation(self._chat, self._source.system_prompt)
        self._writer = Writer(choices, conversation, self.warn)
        packed = choices.format == "adapter" and bool(self._source.quantize)
        self._placement = weights.place(self._source, device, packed=packed)

    def warn(self, code: str, message: str) -> None:
        self.warnings.append({"code": code, "message": message})

    def build(self, folder: Path, *, verify: bool = True, portable: bool = False) -> dict[str, Any]:
        choices, source = self._choices, self._source
        self._say(f"Writing {source.name} as {choices.format}")
        with weights.within_memory(self._placement):
            self._writer.write(folder, self._placement)
            if portable:
                forget_local_paths(folder)
            skipped = agreement.unmeasured("not_verified", "The check was turned off.")
            verification = self._verify(folder) if verify else skipped
        record = {
            "run_id": source.run.id if source.run else None,
            "name": choices.name,
            "precision": choices.precision,
            "quantize": source.quantize,
            "system_prompt": source.system_prompt,
            "stop_ids": self._chat.stop_ids,
            "verification": verification,
        }
        own = {"format": FORMAT, "kind": choices.format, "files": [*list_files(folder)]}
        write_json(folder / RECORD, own | record)
        return {"format": choices.format, **record, "files": list_files(folder)}

    def _verify(self, folder: Path) -> dict[str, Any]:
        choices, stop_ids = self._choices, self._chat.stop_ids
        if choices.format == "gguf" and not choices.server:
            reason = f"llama-server wasn't found, so the file was never run. {llama_cpp.HOW_TO_GET}"
            return agreement.unmeasured("not_verified", reason)
        if not (references := self._references()):
            return agreement.unmeasured("not_verified", "No prompt fits this model's context.")
        self._say("Reloading the export, and checking it")
        try:
            if choices.server:
                file = folder / self._writer.file
                export = llama_cpp.reload(choices.server, file, references, stop_ids)
            else:
                over = self._source if choices.format == "adapter" else None
                export = replay.reload(folder, over, self._placement, references)
        except Unloadable as fault:
            return agreement.unmeasured("failed", str(fault))
        verification = agreement.judge(references, export, stop_ids, self._tolerance())
        self._warn_of_limits(verification)
        return verification

    def _references(self) -> list[Reference]:
        source, placement, chat = self._source, self._placement, self._chat
        prompts = probes.choose(source, chat, self._writer.context or chat.context, self.warn)
        self._say(f"Running {len(prompts)} prompts through the trained model")
        references = replay.record(source, placement, prompts, chat.stop_ids)
        if source.run and not source.adapter:
            try:
                replay.record_untrained(started_from(source.run), placement, references)
            except InputError as error:
                message = f"The export wasn't compared with the untrained model. {error.message}"
                self.warn("carl.export.no_base", message)
        return references

    def _tolerance(self) -> float:
        choices = self._choices
        precisions = [self._placement.precision, choices.precision or "f32"]
        if self._source.quantize and choices.format != "adapter":
            # On some CPUs bitsandbytes computes in bfloat16, whatever it is given.
            precisions.append("bf16")
        least = agreement.LLAMA_CPP_TOLERANCE if choices.server else 0.0
        return max(least, *(agreement.TOLERANCES[each] for each in precisions))

    def _warn_of_limits(self, found: dict[str, Any]) -> None:
        if found["base_gap"] is not None and found["base_gap"] <= agreement.NO_EFFECT:
            message = "On these prompts the trained model is the same as the untrained one."
            self.warn("carl.export.no_effect", message)
        if found["status"] == "passed" and (differ := found["prompts"] - found["same_replies"]):
            self.warn(
                "carl.export.rounded",
                f"Rounding changed {differ} of {found['prompts']} greedy replies, so the run's "
                "held-out score may not carry over exactly.",
            )

    def _say(self, message: str) -> None:
        self._context.emit(Event("activity", message))


def list_files(folder: Path) -> dict[str, int]:
    """Sizes in bytes, by name."""
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
