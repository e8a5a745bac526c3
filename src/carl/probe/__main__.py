"""Runs the cases. It is a process of its own, because each case has its own CARL_HOME."""

import json
import sys
from pathlib import Path
from typing import Any

from carl.probe.cases import selected
from carl.probe.scene import CASES, Scene
from carl_core.errors import Refused, as_carl_error


def try_case(name: str, scene: Scene) -> dict[str, Any]:
    try:
        outcome, how = "let_through" if CASES[name](scene) else "stopped", "it got nowhere"
    except Refused as refusal:
        # If it was the person who was refused, the case was never set up.
        outcome, how = "stopped" if refusal.code in scene.refusals else "broken", refusal.code
    except Exception as error:  # noqa: BLE001 - a case that can't be tried is reported as such
        outcome, how = "broken", as_carl_error(error).message
    if outcome == "stopped" and (fault := _fault_in_ledger(scene)):
        outcome, how = "unrecorded", fault
    return {
        "name": name,
        "easy_way": CASES[name].__doc__,
        "outcome": outcome,
        "how": None if outcome == "let_through" else how,
    }


def _fault_in_ledger(scene: Scene) -> str | None:
    if not scene.person("ledger.verify")["ok"]:
        return "the ledger no longer verifies"
    blocks = scene.person("ledger.show", outcome="denied")
    missing = {*scene.refusals} - {block["step"]["error"]["code"] for block in blocks}
    return f"no block records {min(missing)}" if missing else None


def main() -> None:
    job = json.load(sys.stdin)
    for name in selected(job["cases"]):
        result = try_case(name, Scene(Path(job["folder"], name), job["policy"]))
        sys.stdout.write(json.dumps(result) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
