"""`carl run diff`, `report` and `layers`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from carl.evals.reporting import destination
from carl.evals.reporting.reading import folder_of, open_run
from carl.runtime import uses
from carl.runtime.operation import About, ColumnNames, Context, Device, Use, operation
from carl_core.errors import InputError

if TYPE_CHECKING:
    from carl.evals.reporting.probing import Request

MOST_ROWS = 200
PROMPTS = 16
A_RUN = "A run's id, a unique prefix of it, `last`, or its folder."


def _usage(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def _diff_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    for side in ("a", "b"):
        yield from uses.reading(folder_of(arguments[side], context))


@operation(_diff_effects)
def diff(
    context: Context,
    a: Annotated[str, About(A_RUN, positional=True)],
    b: Annotated[str, About("The same. The gain is its own, over the first.", positional=True)],
    steps: Annotated[bool, About("List each step, side by side.")] = False,
    tolerance: Annotated[
        float, About("Values within this share of each other are the same.", metavar="SHARE")
    ] = 1e-6,
) -> dict[str, Any]:
    from carl.evals.reporting import diffing

    if not 0 <= tolerance < 1:
        raise _usage("--tolerance must be from 0 to under 1.", "One percent is --tolerance 0.01.")
    runs = open_run(a, context), open_run(b, context)
    return diffing.diff(*runs, context, tolerance=tolerance, steps=steps)


def _report_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    folder = folder_of(arguments["run"], context)
    yield from uses.reading(folder)
    yield Use("write", destination.path_for(arguments["output"], folder.name, context.cwd))


@operation(_report_effects)
def report(
    context: Context,
    run: Annotated[str, About(A_RUN, positional=True)] = "last",
    output: Annotated[
        str | None, About("A file or a folder. By default, ./report-RUN.html.", metavar="FILE")
    ] = None,
    rows: Annotated[int, About("The most rows in each list. 0 shows none.", metavar="N")] = 12,
    overwrite: Annotated[bool, About("Replace another HTML file that is there.")] = False,
) -> dict[str, Any]:
    from carl.evals.reporting import page

    if not 0 <= rows <= MOST_ROWS:
        hint = "Every row is in the run's eval_candidate.jsonl."
        raise _usage(f"--rows must be from 0 to {MOST_ROWS}.", hint)
    stored = open_run(run, context)
    path = destination.path_for(output, stored.run.id, context.cwd)
    written, counts = page.render(stored, rows)
    replaced = destination.write(path, written, stored.run.id, overwrite=overwrite)
    gate = stored.record.get("gate") or {}
    return {
        "run_id": stored.run.id,
        "status": stored.record["status"],
        "verdict": gate.get("verdict"),
        "passed": gate.get("passed"),
        "output": str(path),
        "bytes": path.stat().st_size,
        "replaced": replaced,
        "rows": counts,
    }


def _request(context: Context, given: Mapping[str, Any]) -> "Request":
    from carl.data.columns import parse_columns
    from carl.data.sources import locate
    from carl.evals.reporting import probing
    from carl.runtime.models import find_model

    prompts, data, rows = given["prompts"], given["data"], given["rows"]
    for wrong, message, hint in (
        (prompts and data is not None, "--prompt and --data are both given.", "Keep one."),
        (given["before"] and given["compare"], "--compare shows the start too.", "Drop --before."),
        (given["columns"] and data is None, "--columns goes with --data.", "Pass --data FILE."),
        (not all(map(str.strip, prompts)), "A prompt is empty.", probing.GIVE_PROMPTS),
        (rows is not None and rows < 1, "--rows must be at least 1.", f"Try --rows {PROMPTS}."),
        (given["max_tokens"] < 2, "--max-tokens must be at least 2.", "Try --max-tokens 512."),
    ):
        if wrong:
            raise _usage(message, hint)
    # A lone surrogate raises here, and the gate names the argument. A tokenizer's error wouldn't.
    "".join([*prompts, given["system_prompt"] or ""]).encode()
    source = find_model(context.cwd, given["model"], context.warn_of)
    if own := not prompts and data is None:
        data = probing.held_out_file(source)
    elif data is not None:
        data = locate(data, context.cwd)
    return probing.Request(
        source,
        prompts,
        data,
        dict(parse_columns(given["columns"])),
        source.run if own else None,
        rows or len(prompts) or PROMPTS,
        given["max_tokens"],
        given["system_prompt"],
    )


def _layers_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    from carl.data.sources import reading

    yield from uses.of_model(context, arguments["model"])
    yield from reading(_request(context, arguments).data)


@operation(_layers_effects)
def layers(
    context: Context,
    model: Annotated[
        str, About("A run, the folder of an adapter or a model, or a Hub id.", positional=True)
    ],
    prompts: Annotated[
        Sequence[str],
        About("Repeat it for more. By default, the run's test rows.", "--prompt", "TEXT"),
    ] = (),
    data: Annotated[str | None, About("Take the prompts from these rows.", metavar="DATA")] = None,
    before: Annotated[bool, About("Probe the model that it started from.")] = False,
    compare: Annotated[bool, About("Probe both, side by side.")] = False,
    rows: Annotated[
        int | None, About(f"How many rows to take. By default {PROMPTS}.", metavar="N")
    ] = None,
    max_tokens: Annotated[int, About("A longer prompt is cut to this.", metavar="N")] = 512,
    columns: ColumnNames = None,
    system_prompt: Annotated[
        str | None, About("By default, the run's. '' adds none.", metavar="TEXT")
    ] = None,
    device: Device = None,
) -> dict[str, Any]:
    request = _request(context, locals())
    from carl.evals.reporting import probing
    from carl.runtime.settings import setting

    device = setting("device", context.cwd, device)
    return probing.probe(request, device, context, before=before, compare=compare)
