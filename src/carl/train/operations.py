"""`carl train` and `carl demo`."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from carl.evals.profiles import measured_coherence
from carl.runtime.operation import About, ColumnNames, Context, Device, Use, operation
from carl.runtime.project import CONFIG_NAME
from carl.runtime.runs import is_out
from carl.runtime.settings import setting
from carl.train import asked, declaring, launch, launcher, preview, spending
from carl.train.compute import training
from carl.train.config import load_config, parse_set
from carl.train.needs import backend_uses, plan_uses
from carl.train.proposals import ending, taking
from carl.train.schema import Config
from carl_core.errors import InputError

DEMO = Path(__file__).with_name("demo")

Settings = Annotated[
    Sequence[str],
    About("Override any config key; may be repeated.", flag="--set", metavar="KEY=VALUE"),
]


def _exit_code(result: dict[str, Any]) -> int:
    return 3 if result.get("status") == "gate_failed" else 0


@operation(
    declaring.effects,
    exit_code=_exit_code,
    stops_safely=True,
    coherence=measured_coherence,
    preview=declaring.for_approval,
)
def train(
    context: Context,
    config: Annotated[
        str | None, About("A config file. By default, the project's carl.yaml.", metavar="FILE")
    ] = None,
    model: Annotated[str | None, About("A Hub id or a folder.", metavar="MODEL")] = None,
    data: Annotated[
        str | None, About("The training rows: a file, a folder or a Hub dataset.", metavar="DATA")
    ] = None,
    method: Annotated[
        str | None, About("sft, dpo, kto, orpo, grpo or cascade.", metavar="METHOD")
    ] = None,
    columns: ColumnNames = None,
    settings: Settings = (),
    resume: Annotated[str | None, About("Continue a stopped run.", metavar="RUN")] = None,
    from_queue: Annotated[bool, About("Train the next of `carl queue proposals`.")] = False,
    proposal: Annotated[
        str | None, About("Train this proposal, and not the next.", metavar="ID")
    ] = None,
    dry_run: Annotated[bool, About("Show the plan, and time a real step. Save nothing.")] = False,
    no_estimate: Annotated[bool, About("With --dry-run: don't load the weights.")] = False,
    detach: Annotated[bool, About("Train in the background, and return at once.")] = False,
    device: Device = None,
    managed: Annotated[bool, About("Train at your camp, for its credits.")] = False,
    backend: Annotated[
        str | None, About("Another trainer; `carl backends` lists them.", metavar="NAME")
    ] = None,
    processes: Annotated[int | None, About("Train on this many devices.", metavar="N")] = None,
    strategy: Annotated[
        str | None, About("With several: ddp copies the model, fsdp splits it.", metavar="ddp|fsdp")
    ] = None,
    compute: Annotated[
        str | None, About("Train elsewhere: ray://HOST:PORT, hf:FLAVOR, sky:GPU.", metavar="WHERE")
    ] = None,
    max_usd: Annotated[
        float | None, About("The most that a paid run may cost in all.", metavar="DOLLARS")
    ] = None,
    max_minutes: Annotated[
        int | None, About("With --compute: stop the job after this long.", metavar="N")
    ] = None,
) -> dict[str, Any]:
    arguments = dict(locals())
    if launcher.is_follower():
        launcher.follow(setting("device", context.cwd, device))
    if no_estimate and not dry_run:
        raise InputError("carl.usage.invalid", "--no-estimate needs --dry-run.", "Pass both.")
    (given, run), taken = (
        asked.config_and_run(context, arguments),
        asked.proposal_of(context, arguments),
    )
    if managed:
        from carl.train.managed import submitting

        return submitting.train(context, given, dry_run=dry_run, detach=detach)
    target = training.target_of(context, arguments, run)
    if target and run and is_out(run.read()) and not dry_run:
        flags = [flag for _, _, flag in asked.overrides_of(arguments)]
        if tended := training.take_up(target, run, context, flags, detach=detach):
            return tended
    here = setting("device", context.cwd, None if target else device)
    plan = taking.plan_for(taken, given, context) if taken else launch.plan_for(given, context)
    if dry_run:
        result = launch.dry_run(plan, context, None if no_estimate else here, here=not target)
        result = preview.with_terms(result, plan, run, target, device)
        return result | {"proposal": None} | ({"from_proposal": taken.described()} if taken else {})
    if not target:
        plan.backend.check_device(plan, here)
    if quote := preview.quote_for(plan, run, target):
        quote.require()
    paid = [*declaring.trainer_uses(given, target, context)] if quote else []
    if taken:
        journal = taking.take(taken, plan, context, target)
    elif run:
        journal = launch.reopen(run, plan, context, target=target)
    else:
        journal = launch.create(plan, context, target=target)
    spending.record_grant(journal, paid)
    if target:
        return training.begin(target, plan, journal, device, detach=detach)
    if detach:
        return {"proposal": None} | launch.in_background(journal, here, context)
    return launch.in_foreground(plan, journal, here, partial(ending.conclude, journal, context))


def _demo_config(context: Context, settings: Sequence[str]) -> Config:
    return load_config(DEMO / CONFIG_NAME, [*map(parse_set, settings)], context.cwd)


def _demo_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    if folder := arguments["copy_to"]:
        yield from (Use("write", context.cwd / folder / file.name) for file in DEMO.iterdir())
        return
    yield from plan_uses(config := _demo_config(context, arguments["settings"]), context)
    yield from (Use("train"), Use("write"), *backend_uses(config, context))


@operation(_demo_effects, exit_code=_exit_code, stops_safely=True, coherence=measured_coherence)
def demo(
    context: Context,
    settings: Settings = (),
    copy_to: Annotated[
        str | None, About("Don't train; copy the task to a folder, to adapt it.", metavar="FOLDER")
    ] = None,
    device: Device = None,
) -> dict[str, Any]:
    if copy_to:
        return _copy_demo(context.cwd / copy_to)
    device = setting("device", context.cwd, device)
    plan = launch.plan_for(_demo_config(context, settings), context)
    plan.backend.check_device(plan, device)
    journal = launch.create(plan, context)
    return launch.in_foreground(plan, journal, device, partial(ending.conclude, journal, context))


def _copy_demo(folder: Path) -> dict[str, Any]:
    names = sorted(file.name for file in DEMO.iterdir())
    if taken := [name for name in names if (folder / name).exists()]:
        raise InputError(
            "carl.usage.invalid", f"{folder / taken[0]} already exists.", "Choose another folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copyfile(DEMO / name, folder / name)
    return {"status": "copied", "folder": str(folder.resolve()), "files": names}
