"""`carl doctor`."""

import os
import shlex
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from carl.llm import choosing
from carl.runtime import children, secret_store
from carl.runtime.access import places
from carl.runtime.extras import EXTRAS
from carl.runtime.operation import Context, Event, operation
from carl.workspace import configuring
from carl_core.errors import CarlError
from carl_core.paths import real
from carl_core.redaction import excerpt

if TYPE_CHECKING:
    from carl_core.installed import Finding

IMPORT_SECONDS = 120
"""A first import of torch from a network disk can take a minute."""
Result = dict[str, Any]


# It starts a process, but only CARL's own fixed probe, which can import nothing of the project's.
@operation(configuring.reading_settings, exit_code=lambda report: int(not report["ok"]))
def doctor(context: Context) -> Result:
    from carl.camp.entitlements import cache
    from carl.workspace import requirements
    from carl_core.dependencies import probe
    from carl_core.installed import Site

    context.emit(Event("activity", "Importing each optional dependency, in a separate process."))
    installed = Site([*_import_path(context)], requirements.satisfies)
    found = probe(
        requirements.dependencies(), installed, children.environment(context), IMPORT_SECONDS
    )
    members = {extra: {it.name for it in requirements.dependencies([extra])} for extra in EXTRAS}
    missing = {each.dependency.name for each in found if each.status == "missing"}
    checks = {"sandbox": _sandbox(context), "keyring": _keyring()}
    checks |= {"provider": _provider(context), "settings": _settings(context)}
    entitlements = cache.standing().described()
    checks["camp"] = _camp(entitlements)
    broken = any(each.status not in ("ok", "missing") for each in found)
    return {
        "ok": not broken and all(each["status"] != "error" for each in checks.values()),
        "python": sys.executable,
        "dependencies": [_described(each, members) for each in found],
        "missing_extras": [extra for extra, names in members.items() if names & missing],
        "checks": checks,
        "entitlements": entitlements,
    }


def _import_path(context: Context) -> Iterator[str]:
    """Ours, less the project's own folders. An environment inside the project is not one."""
    project, here = places.project_of(context), real(context.cwd)
    homes = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    environments = [real(Path(each)) for each in homes]
    for entry in filter(os.path.isabs, sys.path):
        folder = real(Path(entry))
        installed = folder != here and any(map(folder.is_relative_to, environments))
        if installed or not folder.is_relative_to(project):
            yield entry


def _described(finding: "Finding", members: dict[str, set[str]]) -> Result:
    from carl.runtime.extras import install_command
    from carl.workspace.requirements import NEVER_SUGGESTED

    steps = [["rm", "-r", *finding.remove]] if finding.remove else []
    if finding.install and finding.blamed not in NEVER_SUGGESTED:
        steps.append(install_command(*finding.install))
    return {
        "name": finding.dependency.name,
        "extras": [extra for extra, names in members.items() if finding.dependency.name in names],
        "status": finding.status,
        "version": finding.version,
        "supported": finding.dependency.specifier,
        "detail": excerpt(finding.detail, 600) or None,
        "blamed": finding.blamed,
        "repair": " && ".join(map(shlex.join, steps)) or None,
    }


def _check(status: str, detail: str) -> dict[str, str]:
    return {"status": status, "detail": detail}


def _sandbox(context: Context) -> dict[str, str]:
    from carl.handles.processes import sandbox

    if problem := sandbox.find([places.project_of(context), real(context.cwd)]).problem:
        return _check("missing", f"{problem}, so an agent's programs run only with your approval.")
    return _check("ok", "bubblewrap works.")


def _keyring() -> dict[str, str]:
    from carl.runtime import secret_key

    try:
        secret_store.remember_all()
        place = secret_store.read()["key"]
    except CarlError as error:
        return _check("error", f"{error.message} {error.hint}")
    if place and (file := secret_key.key_file(place)):
        return _check("missing", f"The key to your secrets is in {file}, not in a keyring.")
    if place:
        return _check("ok", f"The key to your secrets is in {place['backend']}.")
    return _usable_keyring()


def _usable_keyring() -> dict[str, str]:
    import keyring
    from keyring.core import load_env

    fallback = "The key to any secrets will be in a file of mode 0600."
    try:
        chosen = load_env() or keyring.get_keyring()
        usable = [each for each in getattr(chosen, "backends", [chosen]) if each.priority >= 1]
    except Exception as error:  # noqa: BLE001 - each backend has errors of its own
        return _check("missing", f"The keyring doesn't work ({error}). {fallback}")
    if not usable:
        return _check("missing", f"There is no keyring. {fallback}")
    return _check("ok", f"{usable[0].name} is there, and holds nothing of CARL's yet.")


def chat_problem(context: Context) -> str | None:
    """Why chat would not start. No server is asked."""
    try:
        choice = choosing.require(context)
    except CarlError as error:
        return f"{error.message} {error.hint}"
    if choice.is_hosted and not choosing.has_key(key := str(choice.key_name)):
        return f"{choice.provider} has no key. `carl secret set {key}` stores one."
    return None


def _provider(context: Context) -> dict[str, str]:
    if problem := chat_problem(context):
        return _check("missing", problem)
    choice = choosing.require(context)
    model = choice.model or f"whatever {choice.base_url} serves"
    return _check("ok", f"{choice.provider}, {model}. It wasn't called.")


def _camp(found: Result) -> dict[str, str]:
    """From the cache alone: the camp isn't asked."""
    status, reason = found["status"], found["reason"]
    said = f"Entitlements: {status}, {found['tier']} tier."
    said += f" {reason['message']} {reason['hint'] or ''}".rstrip() if reason else ""
    if status in ("fresh", "stale"):
        return _check("ok", said)
    if status == "missing" and not reason:
        return _check("ok", f"{said} Nothing local needs any.")
    # A camp that is down, or says no, is no fault of this installation.
    is_down = reason and reason["code"] == "carl.entitlements.network_unavailable"
    is_broken = status == "corrupt" or (status == "unavailable" and not is_down)
    return _check("error" if is_broken else "missing", said)


def _settings(context: Context) -> dict[str, str]:
    shown = configuring.show_config.function(context)
    if problems := shown["problems"]:
        return _check("error", " ".join(f"{it['message']} {it['hint']}" for it in problems))
    ignored = f" {shown['project_file']} is ignored until you trust the folder."
    return _check("ok", "They are valid." + ignored * shown["project_file_ignored"])
