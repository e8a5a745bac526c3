"""`carl research audit`."""

from pathlib import Path
from typing import Any

from carl.research import instability
from carl.runtime.operation import Context, operation
from carl.runtime.operations import list_runs
from carl.runtime.runs import EVALUATION, Run
from carl_core.errors import CarlError


@operation({"read"})
def audit(context: Context) -> list[dict[str, Any]]:
    found = []
    for record in list_runs.function(context):
        if record["method"] == EVALUATION:
            continue
        run = Run(Path(record["run_dir"]))
        try:
            known = {key: record[key] for key in ("run_id", "name", "status")}
            seed = run.surface()["seeds"]["adapter"]
            found.append(known | {"seed": seed} | instability.measure(run))
        except CarlError as error:
            context.warn_of(error)
    return instability.ranked(found)
