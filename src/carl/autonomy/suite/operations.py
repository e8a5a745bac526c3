"""`carl eval agent`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from carl.agent.conditions import FEATURES
from carl.autonomy.suite.attempt import Caps
from carl.autonomy.suite.contestants import Contestant, entered, invalid
from carl.llm import choosing
from carl.runtime.access.allowances import parse_dollars
from carl.runtime.extras import require_extra
from carl.runtime.operation import UNCONFINED, About, Context, Use, operation
from carl.runtime.project import runs_folder
from carl_core.paths import real
from carl_core.steps import new_id

Result = dict[str, Any]
_RANGES = {
    "epochs": (1, 100),
    "max_turns": (1, 500),
    "max_tokens": (16, 16000),
    "max_seconds": (1, 86400),
}


def _many(text: str, flag: str, metavar: str) -> About:
    return About(f"{text} May be repeated.", flag, metavar)


def _contestants(context: Context, given: Mapping[str, Any]) -> list[Contestant]:
    return entered(context, *(given[key] for key in ("models", "commands", "without", "secrets")))


def _effects(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    if given["list_tasks"]:
        return
    from carl.autonomy.suite.outside import job_of
    from carl.handles.processes import running

    # It makes identities, and runs code that an agent wrote: in a sandbox, if there is one.
    yield from (Use("govern"), UNCONFINED)
    yield Use(
        "write", context.cwd / Path(given["output"]).expanduser() if given["output"] else None
    )
    contestants = _contestants(context, given)
    for who in contestants:
        yield from (
            choosing.uses(who.choice) if who.choice else running.effects(context, job_of(who))
        )
    if any(who.choice and who.choice.provider != "local" for who in contestants):
        yield Use("spend", dollars=parse_dollars(given["max_usd"], "--max-usd"))


def _exit_code(result: Result) -> int:
    """A low score is a result. An attempt that couldn't be judged is a fault."""
    rows = (row for agent in result.get("agents", ()) for row in agent["attempts"])
    codes = {row["error"]["code"] for row in rows if row["error"]}
    return 3 if "carl.budget.cap_exceeded" in codes else int(bool(codes))


@operation(_effects, exit_code=_exit_code, stops_safely=True)
def evaluate(
    context: Context,
    models: Annotated[
        Sequence[str], _many("By default, your chat model.", "--model", "PROVIDER:MODEL")
    ] = (),
    commands: Annotated[
        Sequence[str], _many("An outside agent. It gets the task on stdin.", "--command", "WORDS")
    ] = (),
    without: Annotated[
        Sequence[str], _many(f"Also run without: {', '.join(FEATURES)}.", "--without", "FEATURE")
    ] = (),
    tasks: Annotated[Sequence[str], _many("A name, a pattern or a group.", "--task", "TASK")] = (),
    list_tasks: Annotated[bool, About("Only list the tasks and the features.", "--list")] = False,
    epochs: Annotated[int, About("How often each task is tried.", metavar="N")] = 1,
    max_usd: Annotated[str, About("The most that all of it may cost.", metavar="DOLLARS")] = "10",
    task_usd: Annotated[str, About("The most that one try may cost.", metavar="DOLLARS")] = "1",
    max_turns: Annotated[int, About("Replies in one try; twice that in a note.", metavar="N")] = 20,
    max_tokens: Annotated[int, About("The longest reply.", metavar="N")] = 4096,
    max_seconds: Annotated[float, About("The longest try.", metavar="N")] = 900,
    secrets: Annotated[
        Sequence[str], _many("Give the commands a stored secret.", "--secret", "VAR=NAME")
    ] = (),
    output: Annotated[
        str | None, About("A new folder for the scores and the logs.", metavar="FOLDER")
    ] = None,
) -> Result:
    """Each task runs in a scratch project, and is judged by its outcome and by the sentinels."""
    given = dict(locals())
    from carl.autonomy.suite.tasks import selected

    chosen = selected(tasks)
    if list_tasks:
        keys = ("name", "group", "level", "summary", "prompt")
        listed = [{key: getattr(task, key) for key in keys} for task in chosen]
        return {"tasks": listed, "features": FEATURES}
    for name, (least, most) in _RANGES.items():
        if not least <= given[name] <= most:
            flag = f"--{name.replace('_', '-')}"
            raise invalid(f"{flag} can't be {given[name]:g}.", f"Give {least} to {most}.")
    caps = Caps(max_turns, max_tokens, max_seconds, parse_dollars(task_usd, "--task-usd"))
    most_usd = parse_dollars(max_usd, "--max-usd")
    contestants, folder = _contestants(context, given), _folder(context, output)
    require_extra("inspect")
    for task in chosen if any(who.choice for who in contestants) else ():
        for extra in ("autonomy",) * task.is_note + task.extras:
            require_extra(extra)
    from carl.autonomy.suite.evaluating import Evaluating
    from carl.autonomy.suite.trying import Purse

    return Evaluating(context, contestants, chosen, epochs, caps, Purse(most_usd), folder).run()


def _folder(context: Context, output: str | None) -> Path:
    if not output:
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{new_id()[:4]}"
        return runs_folder(context.cwd).with_name("agent-evals") / name
    folder = real(context.cwd / Path(output).expanduser())
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise invalid(f"--output {folder} is there already.", "Give a new or an empty folder.")
    return folder
