"""Each tracker's library. All are given the whole history, so each first drops what it had."""

import os
import re
import shutil
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol


class Sink(Protocol):
    def log(self, step: int, values: dict[str, float]) -> None: ...

    def flush(self) -> None: ...

    def close(self, *, failed: bool) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, project: str, run: str, settings: dict[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for file in folder.glob("events.out.tfevents.*"):
            file.unlink()
        self._event, self._writer = Event, EventFileWriter(str(folder))
        # This has a TensorBoard that is already open forget what it had read.
        start = SessionLog(status=SessionLog.START)
        self._writer.add_event(Event(wall_time=time.time(), step=0, session_log=start))

    def log(self, step: int, values: dict[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def close(self, *, failed: bool) -> None:
        self._writer.close()


class Trackio:
    def __init__(self, folder: Path, project: str, run: str, settings: dict[str, Any]) -> None:
        import trackio

        from carl.evals.observing.trackio_store import database

        self._faults: list[str] = []
        warnings.showwarning = self._note
        if database(project).exists():
            for earlier in [*trackio.Api().runs(project)]:
                if earlier.name == run and not earlier.delete():
                    raise RuntimeError("the steps from before the resume can't be removed")
        self._run = trackio.init(
            project,
            name=run,
            config=settings,
            embed=False,
            auto_log_gpu=False,
            auto_log_cpu=False,
            capture_console=False,
        )

    def _note(self, message: Warning | str, *_: Any, **__: Any) -> None:
        """Trackio never raises: a write that fails is only a warning."""
        if re.match("trackio.*(failed|could not|error)", str(message), re.IGNORECASE):
            self._faults.append(str(message).partition(" User code will")[0])

    def log(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values, step=step)

    def flush(self) -> None:
        if self._faults:
            raise RuntimeError(self._faults[0])

    def close(self, *, failed: bool) -> None:
        self._run.finish()
        self.flush()


class Wandb:
    def __init__(self, folder: Path, project: str, run: str, settings: dict[str, Any]) -> None:
        import wandb

        online = os.environ["WANDB_MODE"] == "online"
        for earlier in [] if online else folder.glob("offline-run-*"):
            shutil.rmtree(earlier)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or re.sub(r"[/\\#?%:]", "-", project)[:128],
            id=run,
            name=run,
            config=settings,
            resume="allow" if online else None,
            # Left alone, it also sends the code, git's state, packages and the machine's load.
            settings=wandb.Settings(
                console="off",
                disable_code=True,
                disable_git=True,
                disable_job_creation=True,
                host="carl",
                program="carl",
                sagemaker_disable=True,
                save_code=False,
                silent=True,
                symlink=False,
                x_disable_machine_info=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        # A server can't drop steps. Those that are taken again give the values that it has.
        self._first = self._run.step if online else 0

    def log(self, step: int, values: dict[str, float]) -> None:
        if step >= self._first:
            self._run.log(values, step=step)

    def flush(self) -> None:
        """It sends in the background."""

    def close(self, *, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


SINKS: dict[str, Callable[..., Sink]] = {
    "tensorboard": TensorBoard,
    "trackio": Trackio,
    "wandb": Wandb,
}
