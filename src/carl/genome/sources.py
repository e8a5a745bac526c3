"""What `carl genome add` was pointed at, as files and as much provenance as it tells."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from carl.genome import store
from carl.genome.artifact import BASE_LICENCE, LONGEST_EXAMPLE, MOST_EXAMPLES, Kind, as_kept
from carl.genome.library import Library
from carl.runtime import gate, models, texts, uses
from carl.runtime.access.places import SENSITIVE_FILE
from carl.runtime.models import ModelSource
from carl.runtime.operation import Context, Use
from carl.runtime.runs import CANDIDATE
from carl_core.errors import CarlError, InputError
from carl_core.files import read_lines

TEXT_FILE, HEAD_FILE = "text.md", "head.json"
DEPLOYMENT_FILE = "deployment.json"
"""Beside a deployed text: which evolution it is of."""
WEIGHTS = "adapter_model.safetensors"
LOADING = models.LOADING
LONGEST_TEXT = 256 << 10
_PICKLES = (".bin", ".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".joblib", ".pyc")
# No text of the user's rows is among these, since provenance is published with an artifact.
_MEASURES = (
    *("n", "baseline", "candidate", "gain", "low", "high", "verdict", "no_worse", "passed"),
    *("higher_is_better", "pass_fail", "scorer", "test_set"),
)


@dataclass(frozen=True)
class Found:
    content: store.Content
    provenance: dict[str, Any]
    details: dict[str, Any] = field(default_factory=dict)
    examples: Sequence[str] = ()


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.genome.invalid", message, hint)


def _path(context: Context, reference: str) -> Path:
    return Path(os.path.abspath(context.cwd / Path(reference).expanduser()))  # noqa: PTH100


def reading(context: Context, kind: str, reference: str) -> Iterator[Use]:
    if not reference:
        raise _invalid("There is nothing to add.", "Give a run, a file or a folder.")
    if kind == "adapter" and models.names_a_run(reference):
        yield uses.of_run(context, reference, trained=True)
    if kind != "resonant" and os.path.lexists(path := _path(context, reference)):
        yield from uses.reading(path)


def find(context: Context, kind: Kind, reference: str, columns: str | None = None) -> Found:
    if columns and kind != "dataset":
        raise _invalid("--columns is for a dataset.", "Leave it out, or give --kind dataset.")
    if kind == "adapter":
        return of_adapter(context, models.find_model(context.cwd, reference, context.warn_of))
    if kind == "resonant":
        return _resonant(reference)
    path = _path(context, reference)
    if kind == "memory" and not path.exists():
        return _memory(context, reference)
    if not path.exists():
        raise _invalid(f"There is no {path}.", f"Give the {kind}'s file or folder.")
    told = {"source": str(path)}
    if kind == "dataset":
        return Found(files_in(path), told, _rows(context, path, columns))
    if kind == "skill":
        if not (path / "SKILL.md").is_file():
            raise _invalid(f"{path} has no SKILL.md.", "Give the skill's folder.")
        return Found(files_in(path), told)
    return Found({TEXT_FILE: _text(path).encode()}, told)


def files_in(path: Path) -> dict[str, Path]:
    """Hidden names are left out."""
    if path.is_file():
        return {path.name: path}
    found = {}
    for parent, folders, files in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for file in (Path(parent, name) for name in files + links if not name.startswith(".")):
            if not file.is_file():
                raise _invalid(f"{file} is not an ordinary file.", "Remove it, or copy it in.")
            # The gate was asked about the folder, and would not have let an agent read this.
            if SENSITIVE_FILE.fullmatch(file.name):
                raise _invalid(f"By its name, {file} holds a secret.", "Move it out first.")
            found[file.relative_to(path).as_posix()] = file
    return found


def may_be_pickle(name: str) -> bool:
    return Path(name).suffix.lower() in _PICKLES


def outcome_of(comparison: dict[str, Any] | None) -> dict[str, Any] | None:
    if not comparison or not comparison["n"]:
        return None
    found = {key: comparison[key] for key in _MEASURES if key in comparison}
    return found | ({"scorer": found["scorer"].rpartition("/")[2]} if "scorer" in found else {})


def of_adapter(context: Context, source: ModelSource) -> Found:
    if not source.run:
        hint = "`carl genome import` takes an adapter or a tuned model from a folder or the Hub."
        raise _invalid(f"'{source.name}' is no run.", f"{hint} For another kind, give --kind.")
    if not source.adapter:
        hint = f"`carl genome import {source.run.id}` extracts an adapter from it."
        raise _invalid(f"Run {source.run.id} trained all of the weights.", hint)
    record, folder = source.run.read(), Path(source.adapter)
    if record["status"] not in ("completed", "gate_failed"):
        message = f"Run {source.run.id} has not finished. Its status is {record['status']}."
        raise _invalid(message, f"See `carl run show {source.run.id}`.")
    content = {name: it for name, it in files_in(folder).items() if not may_be_pickle(name)}
    if WEIGHTS not in content:
        raise _invalid(f"{folder} has no {WEIGHTS}.", "Restore it from a backup.")
    outcome = outcome_of(record["gate"])
    if not outcome or not outcome["passed"]:
        how = "did not pass its eval gate" if outcome else "was not evaluated"
        message = f"Run {source.run.id} {how}, so it is not shown to be better than its start."
        context.warn_of(CarlError("carl.genome.unproven", message, "Its provenance says so."))
    earlier = [run.id for run in models.ancestry(context.cwd, source.adapter)]
    # By its weights, since a run starts from a copy, which may be anywhere.
    began_with = source.run.surface()["model_files"].items()
    start = next((digest for file, digest in began_with if Path(file).name == WEIGHTS), None)
    parent = Library(context).with_file(start) if start else None
    earlier += parent.provenance.runs if parent else ()
    told = {
        "method": record["method"],
        "licence": parent.provenance.licence if parent else BASE_LICENCE,
        "runs": tuple(dict.fromkeys([source.run.id, *earlier])),
        "artifacts": (parent.id,) if parent else (),
        "base": source.base,
        "revision": source.revision,
        "outcome": outcome,
    }
    details = {key: getattr(source, key) for key in LOADING} | shape_of(folder)
    scored, _ = read_lines(source.run.path / CANDIDATE)
    asked = [prompt for line in scored if (prompt := line.get("prompt"))]
    return Found(content, told, details, spread(asked))


def spread(asked: Sequence[str]) -> list[str]:
    """Some of them, evenly through a file that may be sorted."""
    count = min(MOST_EXAMPLES, len(asked))
    return [as_kept(asked[at * len(asked) // count])[:LONGEST_EXAMPLE] for at in range(count)]


def shape_of(folder: Path) -> dict[str, Any]:
    file = folder / models.ADAPTER_CONFIG
    try:
        config = json.loads(file.read_bytes())
        named = config.get("target_modules") or []
        layers = [named] if isinstance(named, str) else sorted(named)
        experts = sorted(config.get("target_parameters") or [])
        return {"rank": config["r"], "layers": layers, "expert_layers": experts}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _invalid(f"Can't read {file}: {error!r}.", "Restore it from a backup.") from error


def _text(file: Path) -> str:
    if not file.is_file() or file.stat().st_size > LONGEST_TEXT:
        raise _invalid(f"{file} is not a file of up to {LONGEST_TEXT >> 10} KiB.", "Give one.")
    raw = file.read_bytes()
    try:
        text = texts.decoded(raw)
    except UnicodeError as error:
        raise _invalid(f"{file} is not UTF-8 text.", "Save it as UTF-8.") from error
    if not text.strip():
        raise _invalid(f"{file} holds no text.", "Check the path.")
    if "\0" in text:
        raise _invalid(f"{file} has a NUL byte, so it is not UTF-8 text.", "Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _rows(context: Context, path: Path, columns: str | None) -> dict[str, Any]:
    report = gate.run("data.check", {"file": str(path), "columns": columns}, context)
    if not report["kept"]:
        raise _invalid(f"{path} has no row that can be used.", "`carl data check` says why.")
    if lost := report["rows"] - report["kept"]:
        message = f"{lost:,} of the {report['rows']:,} rows of {path.name} can't be used."
        context.warn_of(CarlError("carl.data.dropped", message, "`carl data check` says why."))
    named = {"columns": columns} if columns else {}
    return {"shape": report["shape"], "rows": report["kept"]} | named


def _memory(context: Context, reference: str) -> Found:
    known = gate.run("memory.list", {}, context)
    named = [each for each in known if reference and each["id"].startswith(reference)]
    if len(named := known[:1] if reference == "last" else named) != 1:
        message = (
            f"'{reference}' names no file, and {'several memories' if named else 'no memory'}."
        )
        raise _invalid(message, "See `carl memory list`.")
    (memory,) = named
    told = {"source": f"memory:{memory['id']}", "method": f"remembered by {memory['author']}"}
    return Found({TEXT_FILE: memory["text"].encode()}, told)


def _resonant(reference: str) -> Found:
    from carl.train.resonants import store as resonants

    record = resonants.find(reference).record
    made = record["provenance"]
    told = {
        "source": f"resonant:{record['id']}",
        "method": made["made_by"],
        "runs": tuple(it["run_id"] for it in made["sources"] if it.get("run_id")),
        "outcome": outcome_of((made.get("held_out") or {}).get("ranking_against_chance")),
    }
    head = json.dumps({"encoding": record["encoding"]}).encode()
    return Found({HEAD_FILE: head}, told, {"resonant": record["id"], "tags": record["tags"]})
