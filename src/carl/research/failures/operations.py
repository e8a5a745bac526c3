"""`carl eval failures` and `carl data augment`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from carl.data.columns import parse_columns
from carl.data.sources import locate, reading
from carl.runtime import registry, uses
from carl.runtime.extras import require_extra
from carl.runtime.models import trained_by
from carl.runtime.operation import About, ColumnNames, Context, Device, Use, operation
from carl.runtime.runs import Run
from carl.runtime.settings import setting
from carl_core.errors import InputError

if TYPE_CHECKING:
    from carl.research.failures.scoring import Request

MOST_EXAMPLES = 20


def _run(context: Context, reference: str) -> Run:
    run = registry.find(context.cwd, reference, context.warn_of, trained=True)
    trained_by(run)
    require_extra("train")
    return run


def _request(context: Context, given: Mapping[str, Any]) -> "Request":
    run = _run(context, given["run"])
    from carl.research.failures.scoring import Request

    if not 0 <= given["examples"] <= MOST_EXAMPLES:
        message = f"--examples must be from 0 to {MOST_EXAMPLES}."
        raise InputError("carl.usage.invalid", message, "Try --examples 10.")
    data = None if given["data"] is None else locate(given["data"], context.cwd)
    columns = None if given["columns"] is None else parse_columns(given["columns"])
    return Request.of(run, data, columns, not given["no_start"], context.cwd)


def _failures_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield uses.of_run(context, arguments["run"], trained=True)
    yield from _request(context, arguments).uses(context)


@operation(_failures_effects, stops_safely=True)
def failures(
    context: Context,
    run: Annotated[str, About("A training run.", metavar="RUN", positional=True)] = "last",
    data: Annotated[
        str | None,
        About(
            "Rows it was neither trained nor tested on. By default, its dev rows.", metavar="DATA"
        ),
    ] = None,
    columns: ColumnNames = None,
    examples: Annotated[int, About("How many rows to show of each cluster.", metavar="N")] = 3,
    no_start: Annotated[bool, About("Don't also score the model that it began from.")] = False,
    device: Device = None,
) -> dict[str, Any]:
    """It never reads out test rows, and a second call is free. If the run has no dev rows, the
    error gives the `config` and `settings` to train with. Aim data_augment at a cluster's id."""
    request = _request(context, locals())
    from carl.research.failures.report import report
    from carl.research.failures.scoring import score

    scored, kept = score(request, setting("device", context.cwd, device), context)
    return {"run_id": request.run.id, "cached": kept, **report(scored, examples)}


def _augment_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield uses.of_run(context, arguments["run"], trained=True)
    run = _run(context, arguments["run"])
    from carl.research.failures import intake, known, output

    yield from known.reads(run)
    yield from reading(intake.source_of(arguments["rows"], context.cwd))
    path, earlier = output.choose(run, arguments["output"], context)
    yield from (Use("read", earlier), Use("write", path))


@operation(
    _augment_effects,
    exit_code=lambda result: 0 if result["kept"] or result["already_there"] else 2,
)
def augment(
    context: Context,
    rows: Annotated[
        str,
        About("The new rows: as JSON text, or a data file, or `-`.", positional=True, piped=True),
    ],
    cluster: Annotated[str, About("The id of the cluster that they aim at.", metavar="ID")],
    run: Annotated[str, About("The run whose cluster it is.", metavar="RUN")] = "last",
    output: Annotated[
        str | None, About("A .jsonl file. By default, augmented/RUN.jsonl.", metavar="FILE")
    ] = None,
    written_by: Annotated[
        str | None, About("The model that wrote them. An agent leaves this out.", metavar="MODEL")
    ] = None,
) -> dict[str, Any]:
    """Call eval_failures first. Write varied new rows in its `row_form`, with right answers: copies
    of its examples are dropped. They are marked as model-written. To train on them, give train
    the result's `config` and `settings`."""
    found = _run(context, run)
    from carl.research.failures import augmenting

    return augmenting.augment(found, rows, cluster, output, written_by, context)
