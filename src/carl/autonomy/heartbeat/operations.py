"""`carl heartbeat run`, `start`, `stop` and `status`."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Any

from carl.autonomy import leases, notes
from carl.autonomy.heartbeat import roster
from carl.autonomy.heartbeat.beating import Beating, causes_passed
from carl.llm import choosing
from carl.runtime import children
from carl.runtime.access.places import project_of
from carl.runtime.database import transaction
from carl.runtime.operation import About, Context, Event, operation
from carl.runtime.project import user_state
from carl_core.errors import CarlError, InputError, Interrupted
from carl_core.hashing import hash_value

Result = dict[str, Any]
UntilEmpty = Annotated[bool, About("End once every note is done, failed or waiting.")]
Provider = Annotated[str | None, About("Who answers for notes in prose.", metavar="PROVIDER")]
ChatModel = Annotated[str | None, About("The provider's name for the model.", metavar="MODEL")]
LONGEST_LOG = 4 << 20
POLL_SECONDS = 0.05


@operation({"govern"}, stops_safely=True)
def run(
    context: Context,
    until_empty: UntilEmpty = False,
    provider: Provider = None,
    model: ChatModel = None,
) -> Result:
    project = project_of(context)
    beating = Beating(context, project, _choice(context, provider, model), until_empty)
    if not until_empty:
        context.emit(Event("info", f"Working the queue of {project} until stopped."))
    context.emit(Event("activity", "Working the queue"))
    try:
        beating.run()
    except Interrupted as error:
        error.hint = "Nothing is lost: the next heartbeat goes on from here."
        raise
    with transaction() as db:
        return {"worked": [*beating.worked.values()], "notes": notes.counts(db, project.as_uri())}


@operation({"govern"})
def start(
    context: Context,
    until_empty: UntilEmpty = False,
    provider: Provider = None,
    model: ChatModel = None,
) -> Result:
    project, choice = project_of(context), _choice(context, provider, model)
    words = [f"--{name}={value}" for name, value in choice.items() if value]
    child = None
    with transaction() as db:
        if not (working := roster.working(db, project.as_uri())):
            child = _spawn(project, [*words, *["--until-empty"] * until_empty])
            id = roster.enrol(db, project.as_uri(), child.pid, until_empty=until_empty)
        elif not until_empty:
            roster.keep_on(db, working[0].id)
    if child:
        _await_first_beat(child, id, project)
    elif words:
        hint = "To change it, run `carl heartbeat stop` first."
        context.warn_of(CarlError("carl.heartbeat.running", "It keeps its own provider.", hint))
    return _status(context, choice) | {"started": bool(child)}


@operation({"govern"})
def stop(
    context: Context,
    timeout: Annotated[float, About("Seconds to wait for it to save.", metavar="SECONDS")] = 180,
) -> Result:
    if not timeout >= 0:
        raise InputError("carl.usage.invalid", "--timeout can't be negative.", "Try --timeout 60.")
    key, deadline = project_of(context).as_uri(), time.monotonic() + timeout
    with transaction() as db:
        left = asked = {each.id for each in roster.live(db, key)}
        roster.ask_to_stop(db, key)
    while left:
        if time.monotonic() > deadline:
            raise CarlError(
                "carl.heartbeat.still_running",
                f"The heartbeat was asked to stop, and hasn't yet after {timeout:g} s.",
                "It stops once its work is saved. `carl heartbeat status` shows its process.",
            )
        time.sleep(2 * POLL_SECONDS)
        with transaction() as db:
            left = asked & {each.id for each in roster.live(db, key)}
    return _status(context, {}) | {"stopped": len(asked)}


@operation({"read"}, looks_at_record=True)
def status(context: Context, provider: Provider = None) -> Result:
    return _status(context, {"provider": provider})


def _status(context: Context, choice: dict[str, str | None]) -> Result:
    project = project_of(context)
    key = project.as_uri()
    with transaction() as db:
        alive, sleeping = roster.live(db, key), leases.sleeping(db, key)
        held = notes.select(db, "project = ? AND status = 'processing'", key)
        due = leases.any_queued(db, key) or bool(leases.lapsed(db, key, [it.id for it in alive]))
        counts, stopped = notes.counts(db, key), roster.last_stopped(db, key)
        from_before = leases.left_unknowingly(db, key)
    heartbeats = [
        {fact: each.process[fact] for fact in ("pid", "host")}
        | {"started": each.started, "last_beat": each.beat, "until_empty": each.until_empty}
        | {"note": next((it.id for it in held if leases.holder(it) == each.id), None)}
        for each in alive
    ]
    return {
        "running": bool(alive),
        "pid": heartbeats[0]["pid"] if alive else None,
        "heartbeats": heartbeats,
        "notes": counts,
        "due": due or bool(causes_passed(context, project, choice, sleeping)),
        "from_before": from_before,
        "stopped_at": stopped,
        "log": str(_log(project)),
    }


def _choice(context: Context, provider: str | None, model: str | None) -> dict[str, str | None]:
    if provider:
        # So that a slip is an error now, and not when a note needs it.
        choosing.choose(context, provider, model)
    return {"provider": provider, "model": model}


def _log(project: Path) -> Path:
    return user_state() / "heartbeats" / f"{hash_value(project.as_uri())[:16]}.log"


def _spawn(project: Path, flags: list[str]) -> "subprocess.Popen[bytes]":
    log = _log(project)
    log.parent.mkdir(mode=0o700, exist_ok=True)
    if log.exists() and log.stat().st_size > LONGEST_LOG:
        log.replace(log.with_suffix(".old"))
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "carl", "heartbeat", "run", *flags],
            cwd=project,
            env=children.for_the_person(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def _await_first_beat(child: "subprocess.Popen[bytes]", id: str, project: Path) -> None:
    while child.poll() is None:
        with transaction() as db:
            if any(each.id == id and each.beat for each in roster.live(db, project.as_uri())):
                return
        time.sleep(POLL_SECONDS)
    if child.returncode:
        raise CarlError(
            "carl.heartbeat.not_started",
            f"The heartbeat ended at once, with status {child.returncode}.",
            f"See {_log(project)}, or run `carl heartbeat run` in the foreground.",
        )
