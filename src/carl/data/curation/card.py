"""The dataset card. It is made to be published, so it holds no row and no folder's name."""

import re
from pathlib import Path
from typing import Any

from carl.data.curation import folder
from carl.data.curation.recipe import as_yaml, resolved
from carl.data.curation.schema import Recipe
from carl.data.sources import short_name
from carl_core import __version__
from carl_core.personal import scrubbed

SIZES = ("1K", "10K", "100K", "1M", "10M", "100M", "1B", "10B")
WITHHELD = f"(see {folder.RECIPE})"


def dataset_card(recipe: Recipe, summary: dict[str, Any]) -> str:
    source, steps, written = summary["source"], summary["steps"], summary["model_written"]
    shown = _without_personal_data(resolved(recipe, short_name))
    # The folder may be renamed, and the card shouldn't depend on where it was written.
    del shown["output"]
    listing = as_yaml(shown)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", listing))])
    lines = [
        f"---\n{as_yaml(_front_matter(recipe, summary))}---\n",
        f"# {_code(source['name'])}, curated\n",
        f"{summary['kept']:,} of {summary['rows']:,} rows, made by `carl data curate` "
        f"(CARL {__version__}). Train on them with "
        f"`carl train --model MODEL --data {folder.ROWS}`.\n",
        *[f"Marked as model-written: {written:,} of the rows.\n"] * bool(written),
        "| | SHA-256 |\n|---|---|",
        f"| Source, {_code(source['name'])} | `{source['sha256']}` |",
        *(
            f"| Eval set, {_code(each['name'])} | `{each['sha256']}` |"
            for step in steps
            for each in step.get("eval_sets", [])
        ),
        f"| `{folder.ROWS}` | `{summary['sha256']}` |\n",
        "## Steps\n",
        "| step | in | removed | out | details |\n|---|--:|--:|--:|---|",
        *map(_step_line, steps),
        "\n## Personal data\n",
        _personal_data(recipe),
        f"\n## Recipe\n\n{fence}yaml\n{listing}{fence}\n",
        f"`{folder.RECIPE}` is the recipe that made this folder, and `{folder.LINEAGE}` says what "
        "became of each row of the source.",
    ]
    return "\n".join(lines) + "\n"


def _front_matter(recipe: Recipe, summary: dict[str, Any]) -> dict[str, Any]:
    filters = [step.language for step in recipe.steps if step.language]
    languages = [each.keep for each in filters if each.part == "all"]
    at = sum(summary["kept"] >= 1000 * 10**power for power in range(len(SIZES) - 1))
    matter = {
        "pretty_name": f"{Path(summary['source']['name']).stem}, curated",
        "license": recipe.license,
        "language": languages[-1] if languages else None,
        "task_categories": ["text-generation"],
        "size_categories": [f"{SIZES[at - 1]}<n<{SIZES[at]}" if at else f"n<{SIZES[0]}"],
        "tags": ["carl"],
        # Without this, the Hub would take the lineage for data too.
        "configs": [
            {"config_name": "default", "data_files": [{"split": "train", "path": folder.ROWS}]}
        ],
    }
    return {key: value for key, value in matter.items() if value is not None}


def _step_line(step: dict[str, Any]) -> str:
    details = [f"{reason}: {count:,}" for reason, count in step["reasons"].items()]
    redactions = step.get("redactions", {})
    details += [f"{kind}: {count:,} redacted" for kind, count in redactions.items() if count]
    details += [f"noted, {note}: {count:,}" for note, count in step["notes"].items()]
    details += [f"model commit {step['model_commit']}"] if step.get("model_commit") else []
    words = re.sub(r"[\\|<>\[\]*`]", r"\\\g<0>", " ".join("; ".join(details).split()))
    counts = " | ".join(f"{step[key]:,}" for key in ("rows_in", "removed", "rows_out"))
    return f"| {step['number']}. {step['step']} | {counts} | {words} |"


def _personal_data(recipe: Recipe) -> str:
    kinds = dict.fromkeys(
        kind for step in recipe.steps if step.redact for kind in step.redact.kinds
    )
    if not kinds:
        return "Nothing was redacted."
    return (
        f"These kinds were found by pattern and replaced: {', '.join(kinds)}. Patterns miss some, "
        "and names and postal addresses are not looked for."
    )


def _without_personal_data(value: Any) -> Any:
    """A pattern may name someone in order to drop their rows."""
    if isinstance(value, dict):
        return {key: _without_personal_data(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [*map(_without_personal_data, value)]
    if not isinstance(value, str):
        return value
    literal = re.sub(r"\\b|\\|\[(?=.\])|(?<=\[.)\]", "", value)
    return value if all(scrubbed(text) == text for text in (value, literal)) else WITHHELD


def _code(name: str) -> str:
    plain = "".join(c if c.isprintable() and c not in "`|" else "?" for c in name)
    return f"`{plain}`"
