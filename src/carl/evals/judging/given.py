"""Judge settings for the `carl eval` commands: flags, over a run's or the project's own."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from carl.evals.judging.flags import FLAGS
from carl.evals.judging.settings import Judge
from carl.evals.user_scorer import split_reference
from carl.runtime.manual import page
from carl.runtime.operation import Use
from carl.runtime.project import CONFIG_NAME, find_project
from carl.runtime.runs import CONFIG, Run
from carl.runtime.validation import Schema
from carl.runtime.yaml_file import Document, read_yaml
from carl_core.errors import InputError
from carl_core.paths import real


class _Eval(BaseModel):
    judge: Judge


class _File(BaseModel):
    eval: _Eval


_SCHEMA = Schema(_File, f"{page('judges.md')} describes every key.")


def no_judges() -> InputError:
    return InputError(
        "carl.judge.no_models",
        "No judges are named.",
        "List them in eval.judge.models, or give `carl eval` a --judge PROVIDER:MODEL for each. "
        f"{page('judges.md')} has an example.",
    )


def reads(cwd: Path, run: Run | None) -> Iterator[Use]:
    if file := _file(cwd, run):
        yield Use("read", file)


def settled(cwd: Path, arguments: Mapping[str, Any], run: Run | None) -> Judge:
    file = _file(cwd, run)
    document = read_yaml(file) if file else Document()
    top = document.value if isinstance(document.value, dict) else {}
    block = top["eval"].get("judge") if isinstance(top.get("eval"), dict) else None
    if isinstance(block := block or {}, dict):
        _anchor(block, file.parent if file else cwd)
        for parameter, (key, flag) in FLAGS.items():
            if (value := arguments.get(parameter)) not in (None, (), []):
                block[key] = ",".join(value) if key == "models" else value
                path = ("eval", "judge", key)
                kept = {at: it for at, it in document.origins.items() if at[:3] != path}
                document.origins = kept | {path: flag}
        if not block.keys() - {key for key, _ in FLAGS.values() if key != "models"}:
            raise no_judges()
        _anchor(block, cwd)
    document.value = {"eval": {"judge": block}}
    return _SCHEMA.validate(document).eval.judge


def _file(cwd: Path, run: Run | None) -> Path | None:
    if run and run.config()["eval"].get("judge"):
        return run.path / CONFIG
    project = find_project(cwd)
    return project / CONFIG_NAME if project and (project / CONFIG_NAME).is_file() else None


def _anchor(block: dict[str, Any], folder: Path) -> None:
    name = block.get("sentinel")
    if isinstance(name, str) and (reference := split_reference(name)):
        block["sentinel"] = f"{real(folder / reference[0].expanduser())}:{reference[1]}"
