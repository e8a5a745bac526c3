"""`carl process run`, and `process.spawn`, `poll`, `wait`, `stop` and `list`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from carl.handles.processes import running
from carl.handles.processes.job import DEFAULT_SECONDS, Job, Limits, invalid
from carl.handles.table import holder
from carl.runtime.operation import About, Context, Event, Use, operation
from carl_core.redaction import excerpt

Result = dict[str, Any]
Reference = Annotated[
    str, About("A process's handle, a unique prefix, or `last`.", positional=True)
]


def _many(text: str, metavar: str, flag: str | None = None) -> About:
    return About(f"{text} May be repeated.", flag, metavar)


def _taking_a_job(act: Callable[[Context, Job], Result]) -> Callable[..., Result]:
    """`spawn` and `run` have the same parameters."""

    def function(
        context: Context,
        argv: Annotated[
            Sequence[str],
            About("The program and its arguments, after `--`.", None, "ARGV", positional=True),
        ] = (),
        timeout: Annotated[
            float, About("End it, and all it started, after this long.", metavar="SECONDS")
        ] = DEFAULT_SECONDS,
        sandbox: Annotated[
            bool | None,
            About("Isolate it. On for agents, --code and --text.", "--sandbox/--no-sandbox"),
        ] = None,
        code: Annotated[
            str | None,
            About("Python to run, saved as main.py. `-` reads stdin.", None, "TEXT", piped=True),
        ] = None,
        texts: Annotated[
            Sequence[str], _many("Write a file in its scratch folder.", "NAME=TEXT", "--text")
        ] = (),
        files: Annotated[
            Sequence[str], _many("Copy a file or folder there.", "PATH", "--file")
        ] = (),
        keep: Annotated[
            Sequence[str], _many("Take files back from there, as data handles.", "PATTERN")
        ] = (),
        stdin: Annotated[
            str | None, About("Its input. `-` passes on ours.", None, "TEXT", piped=True)
        ] = None,
        cwd: Annotated[str | None, About("Where it starts.", metavar="FOLDER")] = None,
        read: Annotated[Sequence[str], _many("Show this too in the sandbox.", "PATH")] = (),
        write: Annotated[Sequence[str], _many("Let it change this from the sandbox.", "PATH")] = (),
        env: Annotated[Sequence[str], _many("Set a variable.", "VAR=VALUE")] = (),
        secrets: Annotated[
            Sequence[str], _many("Put a stored secret in a variable.", "VAR=NAME", "--secret")
        ] = (),
        memory_mb: Annotated[int | None, About("Limit its memory.", metavar="N")] = None,
        cpu_seconds: Annotated[
            int | None, About("Limit each process's CPU time.", metavar="N")
        ] = None,
        disk_mb: Annotated[
            int | None, About("Limit the scratch folder, and each file.", metavar="N")
        ] = None,
        processes: Annotated[int | None, About("Limit how many run at once.", metavar="N")] = None,
    ) -> Result:
        return act(context, _job(locals()))

    return function


def _job(given: Mapping[str, Any]) -> Job:
    plain = ("argv", "timeout", "sandbox", "code", "files", "keep", "stdin", "cwd", "read", "write")
    return Job(
        **{name: given[name] for name in plain},
        texts=_pairs(given["texts"], "--text", "NAME=TEXT"),
        env=_pairs(given["env"], "--env", "VAR=VALUE"),
        secrets=_pairs(given["secrets"], "--secret", "VAR=NAME"),
        limits=Limits(
            given["memory_mb"], given["cpu_seconds"], given["disk_mb"], given["processes"]
        ),
    )


def _pairs(words: Sequence[str], flag: str, form: str) -> dict[str, str]:
    pairs = {}
    for name, equals, value in (word.partition("=") for word in words):
        if not equals or name in pairs:
            problem = "is given twice" if equals else "has no `=`"
            raise invalid(
                f"In {flag}, '{excerpt(name, 80)}' {problem}.", f"Write {flag} {form}, once each."
            )
        pairs[name] = value
    return pairs


def _effects_of_spawn(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    return running.effects(context, _job(arguments), outlives_call=True)


def _effects_of_run(context: Context, arguments: Mapping[str, Any]) -> Iterator[Use]:
    return running.effects(context, _job(arguments))


def _failed(result: Result) -> int:
    return int((result["status"], result["exit_code"]) != ("exited", 0))


@operation(_effects_of_spawn)
@_taking_a_job
def spawn(context: Context, job: Job) -> Result:
    return running.start(context, job, prepaid=True).result()


@operation(_effects_of_run, exit_code=_failed, stops_safely=True)
@_taking_a_job
def run(context: Context, job: Job) -> Result:
    context.emit(Event("activity", f"Running {job.argv[0] if job.argv else 'the code'}"))
    return running.run(context, job)


@operation({"read"})
def poll(context: Context, process: Reference) -> Result:
    return running.find(context, process, "poll").result()


@operation({"read"}, stops_safely=True)
def wait(
    context: Context,
    process: Reference,
    timeout: Annotated[
        float | None, About("Return after this long, and leave it running.", metavar="SECONDS")
    ] = None,
) -> Result:
    if timeout is not None and not timeout >= 0:
        raise invalid(f"The timeout can't be {timeout:g}.", "Give 0 or more seconds.")
    held = running.find(context, process, "wait")
    held.wait(context, timeout)
    return held.result()


@operation({"write"})
def stop(context: Context, process: Reference) -> Result:
    held = running.find(context, process, "stop")
    held.process.stop()
    return held.result()


@operation({"read"})
def list_processes(context: Context) -> list[Result]:
    running.VAULT.sweep()
    handles = running.VAULT.handles(holder(context))
    return [each.value.summary() | {"owner": each.owner} for each in handles if each.value]
