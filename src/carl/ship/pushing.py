"""`carl push`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from carl.runtime.models import ModelSource, find_model, started_from
from carl.runtime.operation import About, Context, Device, Event, Use, operation
from carl.runtime.runs import Run
from carl.runtime.settings import setting
from carl.runtime.uses import hub_host
from carl.ship.choices import Choices, Format, LlamaCpp, Precision, effects_of, settle
from carl.ship.llama_cpp import HOW_TO_GET
from carl_core.errors import InputError, Refused
from carl_core.files import write_text
from carl_core.redaction import spans

CARD = "README.md"


def _effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from effects_of(context, arguments)
    if not arguments["dry_run"]:
        yield from (Use("network", host=hub_host()), Use("publish", host=hub_host()))


@operation(_effects, exit_code=lambda result: 3 if result["status"] == "refused" else 0)
def push(
    context: Context,
    run: Annotated[str, About("A run's id, or `last`.", metavar="RUN", positional=True)],
    repo: Annotated[str, About("OWNER/NAME on the Hub.", metavar="REPO", positional=True)],
    format: Format = None,
    precision: Precision = None,
    public: Annotated[bool, About("Let anyone see it. By default it is private.")] = False,
    force: Annotated[bool, About("Upload a run that failed its gate. The card says so.")] = False,
    overwrite: Annotated[bool, About("Replace a model that is already there.")] = False,
    dry_run: Annotated[bool, About("Export, check and show the card; upload nothing.")] = False,
    llama_cpp: LlamaCpp = None,
    device: Device = None,
) -> dict[str, Any]:
    source = find_model(context.cwd, run, context.warn_of)
    trained = _allowed(source, force=force)
    record = trained.read()
    choices = settle(context, source, format, precision, llama_cpp)
    _check_uploadable(choices, record)
    from carl.ship import card, hub
    from carl.ship.building import Builder, list_files

    hub.check_name(repo)
    target = None if dry_run else hub.Repository(repo, public=public, overwrite=overwrite)
    if (target.id if target else repo).casefold() == started_from(trained).base.casefold():
        raise InputError(
            "carl.usage.invalid",
            f"{repo} is the run's own base model, which the upload would replace.",
            "Choose another repository.",
        )
    builder = Builder(choices, context, setting("device", context.cwd, device))
    repo, commit, text = target.id if target else repo, None, None
    with TemporaryDirectory(prefix="carl-push-") as scratch:
        folder = Path(scratch)
        export = builder.build(folder, portable=True)
        if verified := export["verification"]["status"] == "passed":
            text = card.compose(choices.source, export, repo)
            write_text(folder / CARD, text)
        files = list_files(folder)
        if verified and target:
            context.emit(Event("activity", f"Uploading {len(files)} files to {repo}"))
            commit = target.upload(folder, files, f"Upload run {record['run_id']} from CARL")
    for code, message in card.cautions(choices.source, choices.format).items():
        builder.warn(code, message)
    if public and target and target.private:
        message = (
            f"{repo} stays private, since its history would be public too. Change that on the Hub."
        )
        builder.warn("carl.push.still_private", message)
    return export | {
        "status": "pushed" if commit else "dry_run" if verified else "refused",
        "repo": repo,
        "url": target.url if target and commit else None,
        "commit": commit,
        "private": target.private if target else not public,
        "forced": record["status"] != "completed",
        "gate": record["gate"],
        "files": files,
        "card": text,
        "warnings": builder.warnings,
    }


def _allowed(source: ModelSource, *, force: bool) -> Run:
    if not source.run:
        raise InputError(
            "carl.run.not_found",
            f"'{source.name}' is not a run, so there is no comparison for its card.",
            "Give a run from `carl run list`.",
        )
    record = source.run.read()
    if record["status"] == "completed" or force:
        return source.run
    gate = record["gate"]
    error = Refused(
        "carl.push.gate_failed",
        f"Run {source.run.id} failed its gate. {' '.join(gate['reasons'])}"
        if gate
        else f"Run {source.run.id} never reached its gate: its status is {record['status']}.",
        "To upload it anyway, with a card that says so, add --force.",
    )
    error.context = {"run_id": source.run.id, "gate": gate}
    raise error


def _check_uploadable(choices: Choices, record: dict[str, Any]) -> None:
    if choices.format == "gguf" and not choices.server:
        raise Refused(
            "carl.export.no_llama_cpp",
            "Only a verified export is uploaded, and GGUF can't be verified without llama-server.",
            HOW_TO_GET,
        )
    if spans(f"{choices.source.system_prompt} {record['name']}"):
        raise Refused(
            "carl.push.secret",
            "The run's system prompt or name holds what looks like a key, and both are uploaded.",
            "Train again without it.",
        )
