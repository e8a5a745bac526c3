"""The process of one job: `fetch` gets its models from the Hub, and `train` trains.

Its stdin is a pipe from the camp. One byte says that the camp has recorded this process. The end of
the pipe says that the camp is gone, and so that it is time to save and stop.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from carl.bridges.camp.jobs import logs, models
from carl.bridges.camp.jobs.workplace import OUTCOME, RUNS
from carl.runtime import gate
from carl.runtime.operation import Context, Event
from carl.runtime.runs import RECORD, Run
from carl.train.managed.references import MODEL_SUFFIXES
from carl.train.managed.wire import TRAINED
from carl_core.errors import CarlError, InputError, Interrupted, as_carl_error
from carl_core.files import write_json
from carl_core.redaction import excerpt

SECONDS_TO_SAVE = 60


def main(task: str, *words: str) -> None:
    line = os.dup(0)
    # Asked whether to run a model's own code, transformers reads the answer from stdin.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if not os.read(line, 1):
        return
    folder = Path.cwd()
    context = Context(folder, lambda event: logs.write(1, event))

    def stop(*_: object) -> None:
        context.stop_requested = True

    def stop_with_the_camp() -> None:
        os.read(line, 1)
        stop()
        time.sleep(SECONDS_TO_SAVE if task == "train" else 0)
        os._exit(1)

    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=stop_with_the_camp, daemon=True).start()
    try:
        outcome = _train(context) if task == "train" else _fetch(context, *words)
    except Interrupted:
        return
    except Exception as cause:  # noqa: BLE001 - it is the job's outcome
        outcome = _failed(as_carl_error(cause).to_dict())
    write_json(folder / OUTCOME, outcome)


def _failed(error: dict[str, Any]) -> dict[str, Any]:
    # The member can't resume the camp's run.
    hint = (error["hint"] or "").partition("To continue the run:")[0].strip()
    return {"status": "failed", "error": error | {"hint": hint}}


def _train(context: Context) -> dict[str, Any]:
    arguments = {}
    for run in (Run(file.parent) for file in context.cwd.glob(f"{RUNS}/*/{RECORD}")):
        if (record := run.read())["status"] in TRAINED:
            return {"status": record["status"]}
        if record["status"] == "failed":
            return _failed(record["failure"])
        context.emit(Event("info", "The camp was restarted. The job goes on from its checkpoint."))
        arguments = {"resume": run.id}
    return {"status": gate.run("train", arguments, context)["status"]}


def _fetch(context: Context, most: str, revision: str, base: str, adapter: str) -> dict[str, Any]:
    """An empty name is of one that came with the job."""
    for name, at in ((base, revision or None), (adapter, None)):
        if name:
            context.emit(Event("activity", f"Fetching {name} from the Hub"))
            _vet(_snapshot(name, at, int(most)), is_base=name == base)
    return {"status": "fetched"}


def _vet(folder: Path, *, is_base: bool) -> None:
    sizes = {file.name: file.stat().st_size for file in folder.iterdir()}
    models.vet(sizes, lambda name: (folder / name).read_bytes(), is_base=is_base)


def _snapshot(name: str, revision: str | None, most: int) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [f"*{suffix}" for suffix in MODEL_SUFFIXES]
    how: dict[str, Any] = {"revision": revision, "token": False, "allow_patterns": wanted}
    how["ignore_patterns"] = ["*/*"]
    try:
        size = sum(it.file_size or 0 for it in snapshot_download(name, dry_run=True, **how))
        if size > most:
            message = f"'{name}' holds {size:,} bytes, and the camp takes {most:,}."
            raise InputError("carl.camp.too_large", message, "Its admin sets CARL_CAMP_JOB_GB.")
        return Path(snapshot_download(name, **how))
    except (CarlError, MemoryError):
        raise
    except Exception as error:
        # A failed transfer comes out of the client as nearly any kind of exception.
        raise InputError(
            "carl.model.unavailable",
            f"The camp can't fetch '{name}': {excerpt(' '.join(str(error).split()), 300)}",
            "Check the name. A camp has no token, so give a gated or private model as a folder.",
        ) from error


if __name__ == "__main__":
    main(*sys.argv[1:])
    sys.stdout.flush()
    # A thread that a reward has left running must not hold the camp's machine.
    os._exit(0)
