"""What `carl train` tells the gate before it runs: its uses, and a preview for approval."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from carl.runtime import uses
from carl.runtime.operation import Context, Use
from carl.runtime.runs import CONFIG
from carl.train import asked, launcher, preview, spending
from carl.train.compute import training
from carl.train.compute.target import Target
from carl.train.config import config_file
from carl.train.needs import backend_uses, compute_uses, plan_uses
from carl.train.proposals import taking
from carl.train.schema import Config
from carl_core.errors import InputError


def effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    yield from launcher.uses(arguments)
    if launcher.is_follower():
        return
    if arguments["managed"]:
        yield from _managed_effects(context, arguments)
        return
    if proposal := asked.proposal_of(context, arguments):
        # An approval is tied to these files, and so to this very proposal.
        yield from (Use("read", proposal.file), Use("read", proposal.run.path / CONFIG))
    elif arguments["resume"] is not None:
        yield uses.of_run(context, arguments["resume"], trained=True)
    elif file := config_file(context.cwd, arguments["config"]):
        yield Use("read", file)
    (config, run), dry_run = asked.config_and_run(context, arguments), arguments["dry_run"]
    target = training.target_of(context, arguments, run)
    if target and training.only_tends(target, run) and not dry_run:
        yield from (*target.uses(), Use("train"), Use("write"))
        return
    yield from plan_uses(config, context)
    # A dry run saves nothing, but its estimate comes from real steps.
    if not (dry_run and (arguments["no_estimate"] or target)):
        yield Use("train")
    if not dry_run:
        yield Use("write")
        yield from spending.less_granted(trainer_uses(config, target, context), run, context)
    elif target:
        yield from compute_uses(target, config, context, dry_run=True)


def trainer_uses(config: Config, target: Target | None, context: Context) -> Iterator[Use]:
    return compute_uses(target, config, context) if target else backend_uses(config, context)


def _managed_effects(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    from carl.train.managed import screening, submitting

    submitting.refuse_local_flags(arguments)
    if given := [it for it in ("compute", "max_usd", "max_minutes") if arguments[it] is not None]:
        message = f"--{given[0].replace('_', '-')} can't be used with --managed."
        raise InputError("carl.usage.invalid", message, "A camp trains for its own credits.")
    if file := config_file(context.cwd, arguments["config"]):
        yield Use("read", file)
    screening.refuse_token_as_written(file, asked.overrides_of(arguments))
    yield from submitting.uses(
        asked.config_and_run(context, arguments)[0], dry_run=arguments["dry_run"]
    )


def for_approval(
    context: Context, arguments: Mapping[str, Any], allowed: Callable[[Use], bool]
) -> str:
    config, run = asked.config_and_run(context, arguments)
    shown = _described(context, arguments, allowed)
    if not (target := training.target_of(context, arguments, run)):
        return shown
    return "\n".join([*preview.elsewhere(target, config, run, allowed), shown]).rstrip()


def _described(
    context: Context, arguments: Mapping[str, Any], allowed: Callable[[Use], bool]
) -> str:
    config, run = asked.config_and_run(context, arguments)
    if proposal := asked.proposal_of(context, arguments):
        if not allowed(Use("read", proposal.run.path)):
            return ""
        lines = [f"# {line}" for line in taking.heading(proposal)]
        return "\n".join([*lines, preview.described(config, context, allowed)])
    source = run.path if run else config_file(context.cwd, arguments["config"])
    hidden = source and not allowed(Use("read", source))
    shown = "" if hidden else preview.described(config, context, allowed)
    if arguments["managed"]:
        from carl.train.managed import submitting

        return f"{submitting.preview(allowed)}\n{shown}".rstrip()
    return shown
