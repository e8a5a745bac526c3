"""A recipe to start from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carl.data.columns import parse_columns
from carl.data.curation.recipe import as_yaml, relative
from carl.data.curation.schema import VERSION
from carl.data.dataset import RowStream
from carl.data.sources import locate
from carl_core.errors import InputError
from carl_core.files import write_text
from carl_core.paths import located, real

STEPS = """\
steps:  # In this order. Remove a '#' to turn a step on.
  # - length: {min: 20, max: 8000, unit: characters}
  # - pattern: {drop: 'as an AI language model', ignore_case: true, part: reply}
  # - language: {keep: [en]}
  # - eval_overlap: {against: held-out.jsonl}
  - redact: {kinds: [email, phone, ssn, card, ip, date_of_birth]}
  - exact_dedup
  - fuzzy_dedup: {threshold: 0.8}
  # - semantic_dedup: {threshold: 0.9}  # Downloads a small embedding model.
"""


def write_starter(file: Path, flags: Mapping[str, str | None], cwd: Path) -> None:
    if file.exists():
        raise InputError(
            "carl.usage.invalid",
            f"{file} already exists.",
            "Run it without --init, or name a new file: `carl data curate NEW.yaml --init`.",
        )
    if not flags["input"]:
        raise InputError(
            "carl.usage.invalid", "--init needs the data to curate.", "Add --input FILE."
        )
    source, columns = locate(flags["input"], cwd), parse_columns(flags["columns"])
    # Opening it finds a wrong path or column now, while it is still a flag.
    RowStream(source, columns)
    folder = real(file).parent
    head: dict[str, Any] = {"version": VERSION, "input": relative(source, folder)}
    head |= {"columns": columns} if columns else {}
    output = located(flags["output"], cwd) if flags["output"] else None
    head["output"] = relative(str(output), folder) if output else "curated"
    folder.mkdir(parents=True, exist_ok=True)
    write_text(file, f"# Paths are relative to this file.\n{as_yaml(head)}{STEPS}")
