"""The answers as a carl.yaml."""

import re
from pathlib import Path
from typing import Any

import yaml

from carl.data.columns import parse_columns
from carl.data.rows import Row
from carl.evals.user_scorer import split_reference
from carl.train.config import load_config
from carl.workspace.interview.questions import MODELS, Interview
from carl_core.errors import InputError
from carl_core.files import atomic_path

HEADER = "# Written by `carl env`. `carl train --dry-run` shows the other keys.\n"
DOCUMENT_TOKENS = 2048
SURE_TO_FIT = 24_000
"""Characters, in the 8,192 tokens of the models that are offered. Prose has about 4 to a token."""


def config_text(interview: Interview, folder: Path) -> str:
    answers, survey = interview.answers, interview.survey
    reward = answers.get("reward")
    if reference := split_reference(reward or ""):
        reward = f"{_relative(str(reference[0]), folder)}:{reference[1]}"
    config: dict[str, Any] = {
        "name": re.sub(r"\s+", "-", Path(survey.dataset.name).stem),
        "model": _model(interview, folder),
        "data": {"train": _relative(answers["dataset"], folder)},
    }
    if columns := answers.get("columns"):
        config["data"]["columns"] = parse_columns(columns)
    if survey.are_documents and not survey.enough(lambda row: _size(row) < 3 * DOCUMENT_TOKENS):
        # The start of a document is worth learning, which half of a conversation is not.
        config["preprocessing"] = {"max_length": DOCUMENT_TOKENS, "overlong": "truncate"}
    config["training"] = {"method": answers["method"]}
    if "stages" in answers:
        config["training"]["stages"] = [{"method": each} for each in interview.methods]
    if reward:
        config["training"]["rewards"] = [reward]
    config["eval"] = {}
    if answers["gate"] != "none":
        is_reward = interview.scorer == answers.get("reward")
        config["eval"]["scorer"] = reward if is_reward else interview.scorer
    if answers["gate"] != "report":
        config["eval"]["gate"] = answers["gate"]
    return HEADER + yaml.safe_dump(config, sort_keys=False, allow_unicode=True, width=1000)


def _model(interview: Interview, folder: Path) -> dict[str, Any]:
    mode, compute, survey = (
        interview.answers["mode"],
        interview.answers["compute"],
        interview.survey,
    )
    fits = survey.are_documents or survey.enough(lambda row: _size(row) < SURE_TO_FIT)
    if compute in MODELS and not fits:
        raise InputError(
            "carl.env.invalid",
            f"Nearly all rows of {survey.dataset.name} are too long for {MODELS[compute]}.",
            "Give --compute a model with a longer context, or shorten the rows.",
        )
    base = _relative(MODELS.get(compute, compute), folder, dotted=True)
    model: dict[str, Any] = {"base": base, "lora": None if mode == "full" else {"rank": 16}}
    return model | ({"quantize": "4bit"} if mode == "qlora" else {})


def _size(row: Row) -> int:
    turns = [*row.messages, *row.chosen]
    return len(row.text or "") + sum(len(turn["content"] or "") for turn in turns)


def _relative(source: str, folder: Path, *, dotted: bool = False) -> str:
    """So that the project can be moved."""
    if not Path(source).is_relative_to(folder):
        return source
    inside = str(Path(source).relative_to(folder))
    return f"./{inside}" if dotted or inside.startswith("~") else inside


def write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(file) as scratch:
        scratch.write_text(text, encoding="utf-8")
        load_config(scratch, [], file.parent)
