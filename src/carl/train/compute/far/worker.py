"""The run itself, on the other machine. It imports little until it has seen what is installed."""

import json
import os
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carl.runtime.operation import Context, Event
from carl.runtime.project import user_state
from carl.runtime.runs import CONFIG, FORMAT, RECORD, SURFACE, Run
from carl.runtime.settings import SETTINGS, setting
from carl.train.compute.far import layout
from carl_core.errors import CarlError, as_carl_error
from carl_core.files import write_json, write_text

if TYPE_CHECKING:
    from carl.train.plan import Plan


def main(bundle: Path, run: Run) -> int:
    context = Context(cwd=run.path.parent, emit=_show)
    # Ray signals every process of a job. Ours, and any trainer's, wait to be asked by the courier.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: setattr(context, "stop_requested", True))
    threading.Thread(target=_end_with_the_courier, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    order = json.loads((bundle / layout.ORDER).read_bytes())
    try:
        if lacking := [*_lacking(order["needs"])]:
            raise _unfit(", ".join(lacking), order)
        _train(order, bundle, run, context)
    except Exception as cause:  # noqa: BLE001 - whatever it is, it is reported home
        traceback.print_exc()
        error = as_carl_error(cause)
        if isinstance(missing := cause.__cause__ or cause, ModuleNotFoundError):
            error = _unfit(f"the module {missing.name}", order)
            error.hint = "Install its package for that Python on each node, or set CARL_PYTHON."
        elif error.code == "carl.extra.missing":
            error = _unfit(f"a package ({error.message.rstrip('.')})", order)
        file = run.path / RECORD
        record = json.loads(file.read_bytes()) if file.exists() else {"format": FORMAT}
        status = "interrupted" if error.exit_code == 130 else "failed"
        write_json(file, record | {"status": status, "failure": error.to_dict()})
        return error.exit_code
    return 0


def _train(order: dict[str, Any], bundle: Path, run: Run, context: Context) -> None:
    from carl.runtime.journal import Journal
    from carl.train import launch, provenance
    from carl.train.config import dump_config

    _keep_state_apart(run.path.with_name("state"))
    run.begin(**order["record"])
    if order["device"] == "cuda":
        _require_card()
    plan = _plan(order, bundle, context)
    if not (found := plan.backend.availability()).ready:
        message = f"The {plan.backend.name} backend can't run on that machine: {found.detail}."
        raise CarlError(layout.ENVIRONMENT, message, found.how and f"On each node: {found.how}")
    write_text(run.path / CONFIG, dump_config(plan.config))
    surface = provenance.describe(plan, context.cwd) | {"engine": order["engine"]}
    write_json(run.path / SURFACE, surface)
    device = setting("device", context.cwd, None if order["device"] == "auto" else order["device"])
    launch.in_foreground(plan, Journal(run, context), device)


def _keep_state_apart(home: Path) -> None:
    """The job leaves nothing in that machine's own, but has the trainers installed there."""
    home.mkdir()
    for name in SETTINGS:
        if name.endswith("_python") and (python := setting(name, home)):
            os.environ[f"CARL_{name.upper()}"] = python
    (home / "environments").symlink_to(user_state() / "environments")
    os.environ["CARL_HOME"] = str(home)


def _require_card() -> None:
    from carl.engine.hardware import pick_device

    try:
        pick_device("cuda")
    except CarlError as error:
        raise CarlError(
            layout.ENVIRONMENT,
            f"On that machine, torch {metadata.version('torch')} can use no CUDA card.",
            "It needs a driver that fits that torch. Choose another machine, or pass --device cpu.",
        ) from error


def _plan(order: dict[str, Any], bundle: Path, context: Context) -> "Plan":
    from carl.train.compute.bundling import rows_of
    from carl.train.managed import references, wire
    from carl.train.planning import make_plan
    from carl.train.schema import Config

    def here(kind: str, name: str) -> str:
        inner = name.removeprefix(wire.INPUTS)
        return name if inner == name else f"{bundle / layout.INPUTS}/{inner}"

    plan = make_plan(references.mapped(Config.model_validate(order["config"]), here), context)
    found, meant = rows_of(plan), order["rows"]
    if other := [name for name in found | meant if found.get(name) != meant.get(name)]:
        raise CarlError(
            layout.ENVIRONMENT,
            f"The {other[0]} rows come out differently there, so it would not be the same run.",
            "Give both machines the same transformers and tokenizers, and set model.revision.",
        )
    plan.exams = {name: exam for name, exam in plan.exams.items() if name in order["exams"]}
    return plan


def _lacking(needs: list[str]) -> Iterator[str]:
    try:
        from packaging.requirements import Requirement
    except ModuleNotFoundError:
        yield from needs
        return
    for need in map(Requirement, needs):
        try:
            version = metadata.version(need.name)
        except metadata.PackageNotFoundError:
            yield str(need)
            continue
        if not need.specifier.contains(version, prereleases=True):
            yield f"{need} (it has {version})"


def _unfit(what: str, order: dict[str, Any]) -> CarlError:
    install = shlex.join([sys.executable, "-m", "pip", "install", *order["requirements"]])
    return CarlError(
        layout.ENVIRONMENT,
        f"The Python there, {sys.executable}, lacks {what}.",
        f"Set CARL_PYTHON there to one that has it, or on each node run: {install}",
    )


def _show(event: Event) -> None:
    """For the service's own view of the job. Nothing reads it back."""
    sys.stdout.write(f"{event.message!a}"[1:-1] + "\n")
    sys.stdout.flush()


def _end_with_the_courier(pipe: int) -> None:
    os.read(pipe, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), Run(Path(sys.argv[2]))))
