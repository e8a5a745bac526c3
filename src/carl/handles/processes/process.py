"""CARL's side of one supervised process."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, cast

from carl.handles.processes import sandbox, scratch
from carl.handles.processes.job import CODE_FILE
from carl.handles.processes.plan import Plan
from carl.handles.processes.supervisor import folders
from carl.handles.processes.supervisor.main import LET_GO, STOP, Ending, Orders
from carl.runtime import children
from carl_core.errors import CarlError, as_carl_error
from carl_core.redaction import excerpt

OUTPUT_CAP = 32 << 20
# Not `-m`, which would import all of CARL for every process.
_SUPERVISOR = "import sys; sys.path.append(sys.argv[1]); from supervisor.main import main; main()"


class Process:
    def __init__(
        self,
        plan: Plan,
        secrets: Mapping[str, str],
        outputs: list[Path],
        when_ended: Callable[["Process"], None],
    ) -> None:
        self.plan, self.outputs, self._when_ended = plan, outputs, when_ended
        self.began = time.monotonic()
        self.ending: Ending | None = None
        self.kept: dict[str, Path] = {}
        self.warnings: list[dict[str, str]] = []
        self.done = threading.Event()
        self._starter, self._lock = os.getpid(), threading.RLock()
        self._folder = Path(tempfile.mkdtemp(prefix="carl-process-")).resolve()
        self.scratch = self._folder / "scratch"
        with ExitStack() as on_failure:
            on_failure.callback(folders.remove, str(self._folder))
            self._status = on_failure.enter_context(tempfile.TemporaryFile())
            with tempfile.TemporaryFile() as options:
                orders = self._orders(secrets, options)
                self._supervisor = on_failure.enter_context(self._start_supervisor(orders))
            self._pipe = cast(IO[bytes], self._supervisor.stdin)
            on_failure.callback(self._tell, LET_GO)
            self._tell(json.dumps(orders).encode() + b"\n")
            if "pid" not in (answer := self._answer() or {"error": "its supervisor ended"}):
                raise not_started(plan, answer["error"])
            self.pid: int = answer["pid"]
            threading.Thread(target=self._watch, name="carl-process", daemon=True).start()
            on_failure.pop_all()

    def _orders(self, secrets: Mapping[str, str], options: IO[bytes]) -> Orders:
        plan, job = self.plan, self.plan.job
        for name in (self.scratch.name, *sandbox.SHARED_FOLDERS):
            (self._folder / name).mkdir()
        scratch.fill(self.scratch, plan)
        (stdin := self._folder / "stdin").write_text(job.stdin or "", "utf-8", "replace")
        cwd, program = str(plan.cwd or self.scratch), str(self.scratch / plan.program)
        places = ["CARL_SCRATCH", *["HOME", "TMPDIR"] * plan.confined]
        environment = {**plan.environment, **dict.fromkeys(places, str(self.scratch)), "PWD": cwd}
        environment |= {**job.env, **secrets}
        arguments = job.argv[1:] if job.argv else [str(self.scratch / CODE_FILE)]
        # A Python finds its venv by this word, and can't if it is relative to another folder.
        argv = [program if os.sep in plan.argv[0] else plan.argv[0], *arguments]
        descriptors = []
        if plan.sandboxed:
            plan.sight.guard(plan.project, plan.excludes)
            if job.stand_in and plan.project:
                plan.sight.stand_in(plan.project, job.stand_in.folder, job.stand_in.lent)
            words = [*plan.sight.arguments(self._folder, self.scratch), "--chdir", cwd]
            # Bubblewrap itself runs outside, so the job's LD_PRELOAD mustn't reach it. The
            # variables go in a file because anyone can read a command line.
            words += [word for pair in environment.items() for word in ("--setenv", *pair)]
            options.write(b"".join(os.fsencode(word) + b"\0" for word in words))
            options.seek(0)
            descriptors = [options.fileno(), self._status.fileno()]
            argv = [*plan.bubblewrap.command, "--args", str(descriptors[0])]
            argv += ["--json-status-fd", str(descriptors[1]), "--", program, *arguments]
            program, environment = argv[0], plan.context.inherited()
        return Orders(
            parent=os.getpid(),
            argv=argv,
            program=program,
            environment=environment,
            cwd=cwd,
            folder=str(self._folder),
            stdin=str(stdin),
            outputs=[str(path) for path in self.outputs],
            output_cap=OUTPUT_CAP,
            secrets=[value for value in secrets.values() if value],
            timeout=job.timeout,
            limits=asdict(plan.limits),
            sandboxed=plan.sandboxed,
            descriptors=descriptors,
            placeholders=[str(path) for path in plan.sight.placeholders] if plan.sandboxed else [],
        )

    def _start_supervisor(self, orders: Orders) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SUPERVISOR, str(Path(__file__).parent)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            # The identity is here, among the ancestors of all that the child starts.
            env=children.environment(self.plan.context, strict=True),
            pass_fds=orders["descriptors"],
            start_new_session=True,
        )

    def _tell(self, message: bytes) -> None:
        # If the supervisor has gone, its missing answer says so.
        with self._lock, suppress(BrokenPipeError):
            while message and not self._pipe.closed:
                message = message[os.write(self._pipe.fileno(), message) :]

    def _answer(self) -> Any:
        line = cast(IO[bytes], self._supervisor.stdout).readline()
        return json.loads(line) if line else None

    def _watch(self) -> None:
        try:
            with ExitStack() as stack:
                stack.callback(self._when_ended, self)
                stack.callback(self._let_go)
                stack.enter_context(self._status)
                self.ending = self._checked(answer) if (answer := self._answer()) else self._lost()
                self.kept, faults = scratch.take(self.scratch, list(self.plan.job.keep))
                self.warnings += [{"code": "carl.process.not_kept", "message": f} for f in faults]
        except Exception as cause:  # noqa: BLE001 - no caller is here, so the result tells of it
            error = as_carl_error(cause)
            self.warnings.append({"code": error.code, "message": error.message})
        finally:
            self.done.set()

    def _checked(self, ending: Ending) -> Ending:
        """Bubblewrap reports an exit code only for a program that it managed to start."""
        self._status.seek(0)
        plainly_failed = ending["status"] == "exited" and ending["exit_code"] == 1
        if self.plan.sandboxed and plainly_failed and b"exit-code" not in self._status.read():
            complaint = excerpt(self.outputs[1].read_text(errors="replace").strip(), 500)
            ending["status"], ending["reason"] = "not_started", complaint
        return ending

    def _lost(self) -> Ending:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        reason = "Its supervisor was killed. What had left its process group may still be running."
        seconds = time.monotonic() - self.began
        return Ending(status="lost", reason=reason, exit_code=None, seconds=seconds, dropped=[0, 0])

    def _let_go(self) -> None:
        self._tell(LET_GO)
        with self._lock, self._supervisor:
            pass
        if self._folder.exists():
            folders.remove(str(self._folder))

    def ask_to_stop(self) -> None:
        if os.getpid() == self._starter and self.ending is None:
            self._tell(STOP)

    def stop(self) -> None:
        """Returns once everything that it started has ended. In a fork of CARL it does nothing."""
        self.ask_to_stop()
        if os.getpid() == self._starter:
            self.done.wait()


def not_started(plan: Plan, reason: str | None) -> CarlError:
    return CarlError(
        "carl.process.not_started",
        f"'{plan.argv[0]}' could not be started: {reason}",
        "A script needs a #! line, and in the sandbox its interpreter must be in sight (--read).",
    )
