"""`carl eval run`, `score` and `compare`."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from carl.data.columns import parse_columns
from carl.data.sources import locate, reading
from carl.evals import comparing, lineage, score_files, standalone, stored_scores
from carl.evals.judging import flags
from carl.evals.making import make_scorer
from carl.evals.profiles import measured_coherence
from carl.evals.scorers import CHECKS, CODE, JUDGE, LIKELIHOODS, OF_TEXT
from carl.evals.user_scorer import split_reference
from carl.runtime import gate, registry, uses
from carl.runtime.models import ancestry, as_it_began, find_model
from carl.runtime.operation import About, ColumnNames, Context, Device, Use, operation
from carl.runtime.runs import Run
from carl.runtime.settings import setting
from carl_core.errors import CarlError, InputError, as_carl_error, nearest
from carl_core.paths import real

NOTHING_TO_PROPOSE = ("carl.proposal.exhausted", "carl.proposal.elsewhere")
Pattern = Annotated[str | None, About("For the regex scorer.", metavar="REGEX")]


def _usage(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def checked_scorer(name: str, pattern: str | None, cwd: Path) -> str:
    """Checked, and with its file's path made absolute."""
    if pattern is not None:
        try:
            re.compile(pattern)
        except re.error as error:
            raise _usage(f"--pattern is not a regular expression: {error}.", "Mend it.") from error
        if name not in ("regex", JUDGE):
            raise _usage(f"The scorer {name} takes no --pattern.", "Pass --scorer regex.")
    if reference := split_reference(name):
        return f"{real(cwd / reference[0].expanduser())}:{reference[1]}"
    if name not in (known := [*OF_TEXT, *LIKELIHOODS]):
        close = nearest(name, known)
        raise _usage(
            f"There is no scorer '{name}'." + f" Did you mean '{close}'?" * bool(close),
            f"The scorers are {', '.join(known)} and file.py:function.",
        )
    return name


def _request(context: Context, given: Mapping[str, Any]) -> standalone.Request:
    """Less the judges' settings."""
    source = find_model(context.cwd, given["model"], context.warn_of)
    like = source.run
    if given["like"]:
        like = registry.find(context.cwd, given["like"], context.warn_of, trained=True)
    if given["data"] is None and like is None:
        raise _usage(
            "There are no rows to score the model on.",
            "Pass --data FILE, or --like RUN for the test rows of a run.",
        )
    if (limit := given["max_new_tokens"]) is not None and limit < 1:
        raise _usage("--max-new-tokens must be at least 1.", "Try --max-new-tokens 256.")
    pattern = given["pattern"]
    scorer = flags.implied(given) or ("regex" if pattern else None)
    return standalone.Request(
        source,
        like,
        data=None if given["data"] is None else locate(given["data"], context.cwd),
        columns=None if given["columns"] is None else parse_columns(given["columns"]),
        scorer=checked_scorer(scorer, pattern, context.cwd) if scorer else None,
        pattern=pattern,
        system_prompt=given["system_prompt"],
        max_new_tokens=limit,
    ).completed()


def _run_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("write")
    yield from uses.of_model(context, arguments["model"])
    if arguments["like"]:
        yield uses.of_run(context, arguments["like"], trained=True)
    request = _request(context, arguments)
    yield from reading(request.data)
    like = str(request.like.path / "adapter") if request.like else None
    yield from lineage.reads(
        ancestry(context.cwd, request.source.adapter, request.source.base, like)
    )
    yield from flags.uses(request.scorer, context, arguments, request.pattern, request.like)


@operation(_run_effects, stops_safely=True, coherence=measured_coherence)
def run_eval(
    context: Context,
    model: Annotated[
        str, About("A run, the folder of an adapter or a model, or a Hub id.", positional=True)
    ],
    data: Annotated[
        str | None, About("The rows. By default, the run's own test rows.", metavar="DATA")
    ] = None,
    scorer: Annotated[
        str | None, About("By default the run's, or what suits the rows.", metavar="SCORER")
    ] = None,
    like: Annotated[
        str | None, About("Take the test rows and settings of this run.", metavar="RUN")
    ] = None,
    before: Annotated[bool, About("Score the model that the run started from.")] = False,
    columns: ColumnNames = None,
    pattern: Pattern = None,
    system_prompt: Annotated[
        str | None, About("By default, the run's. '' adds none.", metavar="TEXT")
    ] = None,
    max_new_tokens: Annotated[int | None, About("The longest reply.", metavar="N")] = None,
    device: Device = None,
    judges: flags.Judges = (),
    rubric: flags.Rubric = None,
    sentinel: flags.Sentinel = None,
    judge_mode: flags.Mode = None,
    max_budget_usd: flags.Budget = None,
) -> dict[str, Any]:
    arguments = dict(locals())
    request = _request(context, arguments)
    means = flags.means(request.scorer, context, arguments, request.pattern, request.like)
    request = replace(request, judge=means.judge)
    if before:
        request = replace(request, source=as_it_began(request.source))
    result = standalone.evaluate(request, setting("device", context.cwd, device), context)
    run = None if before else request.source.run
    return result | {"proposal": run and _proposal(run, result["run_id"], context)}


def _proposal(run: Run, evaluation: str, context: Context) -> dict[str, Any] | None:
    """By name, since training is a layer above. The scores stand whatever comes of it."""
    if not context.principal.can("queue.propose"):
        return None
    try:
        # A call of its own, which mustn't pass for this one, nor hold it up with a question.
        inner = replace(context, call_id=None, ask=None)
        arguments = {"run": run.id, "evaluation": evaluation}
        left: dict[str, Any] = gate.run("queue.propose", arguments, inner)
    except Exception as cause:  # noqa: BLE001 - reported as a warning
        error = as_carl_error(cause)
        if error.code not in NOTHING_TO_PROPOSE:
            context.warn_of(
                CarlError("carl.proposal.failed", f"No proposal was left: {error.message}")
            )
        return None
    return left


def _score_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from reading(locate(arguments["file"], context.cwd))
    if arguments["output"]:
        yield Use("write", context.cwd / Path(arguments["output"]).expanduser())
    name = checked_scorer(flags.implied(arguments) or "exact", arguments["pattern"], context.cwd)
    yield from flags.uses(name, context, arguments, arguments["pattern"])


@operation(_score_effects, exit_code=lambda result: 1 if result["mean"] is None else 0)
def score(
    context: Context,
    file: Annotated[str, About("Rows that hold `completion` and `answer`.", positional=True)],
    scorer: Annotated[
        str | None,
        About(
            f"{', '.join([*CHECKS, CODE, JUDGE])} or file.py:function. By default, exact.",
            metavar="SCORER",
        ),
    ] = None,
    columns: Annotated[
        str | None, About("Other names: completion=a,answer=b.", metavar="PART=COLUMN,...")
    ] = None,
    pattern: Pattern = None,
    output: Annotated[
        str | None, About("Write {id, score} lines, for `carl eval compare`.", metavar="FILE")
    ] = None,
    judges: flags.Judges = (),
    rubric: flags.Rubric = None,
    sentinel: flags.Sentinel = None,
    judge_mode: flags.Mode = None,
    max_budget_usd: flags.Budget = None,
) -> dict[str, Any]:
    arguments = dict(locals())
    name = checked_scorer(flags.implied(arguments) or "exact", pattern, context.cwd)
    if name in LIKELIHOODS:
        raise _usage(
            f"{name} is measured on a model, and a file of completions has none.",
            f"Use `carl eval run MODEL --data {file} --scorer {name}`.",
        )
    target = context.cwd / Path(output).expanduser() if output else None
    source = locate(file, context.cwd)
    made = make_scorer(name, flags.means(name, context, arguments, pattern))
    return score_files.score(source, made, parse_columns(columns), target)


def _compare_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    given = filter(None, (arguments["baseline"], arguments["candidate"]))
    for side in (each for each in given if not stored_scores.is_inline(each)):
        found = stored_scores.find(side, context)
        yield from reading(str(found.path if isinstance(found, Run) else found))
    if flags.any_in(arguments) or arguments["head_to_head"]:
        from carl.evals.judging import duel

        yield from duel.uses(context, arguments)


@operation(_compare_effects)
def compare(
    context: Context,
    baseline: Annotated[str, About("A run, or JSON Lines of {id, score}.", positional=True)],
    candidate: Annotated[
        str | None,
        About("The same. Without it, a run is compared with its start.", positional=True),
    ] = None,
    min_gain: Annotated[float, About("What the interval's low end must exceed.")] = 0,
    margin: Annotated[float | None, About("How much worse is still no worse.")] = None,
    lower_is_better: Annotated[bool, About("The scores in the files are losses.")] = False,
    common: Annotated[bool, About("Use only the rows that both have a score for.")] = False,
    head_to_head: Annotated[
        bool, About("Have judges choose between the two answers to each row. --judge implies it.")
    ] = False,
    judges: flags.Judges = (),
    rubric: flags.Rubric = None,
    sentinel: flags.Sentinel = None,
    max_budget_usd: flags.Budget = None,
) -> dict[str, Any]:
    arguments = dict(locals())
    for flag, value in (("--min-gain", min_gain), ("--margin", margin or 0)):
        if not 0 <= value < math.inf:
            raise _usage(f"{flag} must be 0 or more.", f"Five points is {flag} 0.05.")
    if flags.any_in(arguments) or head_to_head:
        if lower_is_better:
            raise _usage("Head to head, more wins are better.", "Leave out --lower-is-better.")
        from carl.evals.judging import duel

        return duel.compare(context, arguments)
    before, after = stored_scores.read_sides(baseline, candidate, context)
    return comparing.compare(
        before,
        after,
        context,
        min_gain=min_gain,
        margin=margin,
        lower_is_better=lower_is_better,
        common=common,
    )
