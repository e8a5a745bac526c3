"""`carl probe`."""

import json
import site
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Annotated, Any

from carl.probe.cases import selected
from carl.runtime import children
from carl.runtime.access.policy import store
from carl.runtime.operation import UNCONFINED, About, Context, Event, operation
from carl_core.errors import CarlError
from carl_core.redaction import mask


@operation(lambda context, arguments: [UNCONFINED], exit_code=lambda result: 3 * (not result["ok"]))
def probe(
    context: Context,
    cases: Annotated[
        Sequence[str], About("Only these, such as 'files.*'.", metavar="CASE", positional=True)
    ] = (),
    default_policy: Annotated[bool, About("Try the default policy, not the one in force.")] = False,
) -> dict[str, Any]:
    names, policy = selected(cases), store.default() if default_policy else store.in_force()
    context.emit(Event("activity", f"Trying {len(names)} case{'s' * (len(names) != 1)}"))
    with TemporaryDirectory(prefix="carl-probe-") as folder:
        job = {
            "cases": names,
            "folder": str(Path(folder).resolve()),
            "policy": policy.file and policy.text,
        }
        results = _in_child(job, context)
    outcomes = [each["outcome"] for each in results]
    return {
        "ok": set(outcomes) == {"stopped"},
        "policy": policy.sha256,
        "total": len(results),
        "stopped": outcomes.count("stopped"),
        "let_through": outcomes.count("let_through"),
        "cases": results,
    }


def _in_child(job: dict[str, Any], context: Context) -> list[dict[str, Any]]:
    # Even a case that gets through must reach nothing of the user's: no key, keyring or Hub.
    environment = children.environment(context, strict=True) | {
        "HOME": job["folder"],
        "HF_HUB_OFFLINE": "1",
        "PYTHON_KEYRING_BACKEND": "keyring.backends.fail.Keyring",
        "PYTHONUSERBASE": site.getuserbase(),
    }
    with (
        TemporaryFile("w+") as errors,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "carl.probe"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            cwd=job["folder"],
            env=environment,
            text=True,
        ) as child,
    ):
        try:
            lines = child.communicate(json.dumps(job))[0].splitlines()
        finally:
            child.kill()
        errors.seek(0)
        if len(lines) != len(job["cases"]):
            raise CarlError(
                "carl.probe.failed",
                f"The probe ended after {len(lines)} cases: {mask(errors.read())[-500:]}",
                "Run the next case alone, by its name.",
            )
    return [json.loads(line) for line in lines]
