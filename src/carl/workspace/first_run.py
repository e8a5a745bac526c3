"""`carl init`. With no flags it only looks. The wizard calls it once for each thing to set up."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any
from urllib.parse import urlsplit

from carl.camp import session
from carl.llm import choosing
from carl.runtime import consent as consents
from carl.runtime import gate
from carl.runtime.database import transaction
from carl.runtime.extras import EXTRAS
from carl.runtime.operation import UNCONFINED, About, Context, Use, operation
from carl.runtime.project import CONFIG_NAME, find_project, user_state
from carl.workspace import configuring, projects, settings_file
from carl_core import redaction
from carl_core.errors import CarlError, InputError, nearest
from carl_core.files import write_json

FORMAT = 1
DONE, SKIPPED = "setup-done.json", "setup-skipped.json"
"""With either in the user's state, a start asks nothing."""
Arguments = Mapping[str, Any]


def _effects(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield from configuring.reading_settings(context, arguments)
    if not any(arguments.values()):
        return
    yield from (Use("govern"), Use("write"))
    _check(arguments)
    if arguments["sample"]:
        yield Use("write", place := projects.located(context, arguments["sample"]))
        projects.check_place(place)
    if arguments["extras"]:
        # pip fetches from its own index, and runs whatever builds a package.
        yield from (Use("network"), UNCONFINED)


def _check(arguments: Arguments) -> None:
    """Everything, before anything is changed."""
    if variable := arguments["key_from"]:
        _check_variable(variable)
    for flag, name in [("model", "chat_model"), ("base_url",) * 2, ("provider",) * 2]:
        if value := arguments[flag]:
            configuring.refuse_key(name, value)
            configuring.checked(name, value, f"--{flag.replace('_', '-')}")
    if not arguments["provider"] and (variable or arguments["model"] or arguments["base_url"]):
        hint = f"Choose from {', '.join(choosing.PROVIDERS)}."
        raise _usage("--model, --base-url and --key-from need --provider.", hint)
    if arguments["provider"] == "local" and (variable or arguments["base_url"]):
        raise _usage("The local provider has no key and no address.", "Leave that flag out.")
    _among(_listed(arguments["extras"]), EXTRAS, "extra")
    _among(_listed(arguments["consent"]), [*consents.FLAGS, "none"], "consent flag")
    if arguments["skip"] and sum(map(bool, arguments.values())) > 1:
        raise _usage("--skip sets nothing up, so it goes alone.", "Leave it out.")


def _check_variable(variable: str) -> None:
    if os.environ.get(variable, "").strip():
        return
    if re.fullmatch("[A-Z_][A-Z0-9_]{0,40}", variable) and not redaction.spans(variable):
        raise _usage(f"The variable {variable} is empty.", "Export it, and run this again.")
    if len(variable) >= redaction.SHORTEST:
        redaction.remember(variable)
    raise _usage(
        "--key-from takes the name of an environment variable that is set, not a key.",
        "Or pipe the key to `carl secret set NAME`. If you typed a key, it is in your history.",
    )


def _listed(given: Sequence[str]) -> list[str]:
    return [*dict.fromkeys(name for each in given for name in each.replace(",", " ").split())]


def _among(names: Sequence[str], known: Collection[str], kind: str) -> None:
    for name in (each for each in names if each not in known):
        guess = f"Did you mean {close}? " if (close := nearest(name, known)) else ""
        raise _usage(f"There is no {kind} '{name}'.", f"{guess}Choose from {', '.join(known)}.")


def _usage(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def _exit_code(result: dict[str, Any]) -> int:
    return int(bool(result.get("doctor")) and not result["doctor"]["ok"])


@operation(_effects, exit_code=_exit_code)
def init(
    context: Context,
    provider: Annotated[
        str | None, About(f"One of {', '.join(choosing.PROVIDERS)}.", metavar="PROVIDER")
    ] = None,
    model: Annotated[str | None, About("The chat model's name.", metavar="MODEL")] = None,
    base_url: Annotated[str | None, About("The provider's address.", metavar="URL")] = None,
    key_from: Annotated[
        str | None, About("Store the key that this variable holds.", metavar="VARIABLE")
    ] = None,
    extras: Annotated[Sequence[str], About(f"Install: {', '.join(EXTRAS)}.", metavar="A,B")] = (),
    consent: Annotated[
        Sequence[str],
        About(f"Turn these on and the rest off: {', '.join(consents.FLAGS)}, none.", metavar="A,B"),
    ] = (),
    sample: Annotated[str | None, About("Make the sample project here.", metavar="FOLDER")] = None,
    doctor: Annotated[bool, About("Then run `carl doctor`.")] = False,
    yes: Annotated[bool, About("Ask nothing: what no flag sets stays as it is.")] = False,
    skip: Annotated[bool, About("Set nothing up, and stop offering to at the start.")] = False,
    key: Annotated[str | None, About("The provider's key.", secret=True)] = None,
) -> dict[str, Any]:
    if not (provider or extras or consent or sample or doctor or yes or skip or key):
        return probes(context)
    done: list[str] = []
    if key := os.environ[key_from] if key_from else key:
        done.append(_store_key(context, provider, base_url, key.strip()))
    if provider:
        done.append(_set_provider(context, provider, {"chat_model": model, "base_url": base_url}))
    if consent:
        done.append(_set_consent(context, _listed(consent)))
    if sample:
        made = projects.make_sample(context, place := projects.located(context, sample))
        done.append(f"The sample project is {'' if made else 'already '}in {place}.")
    if extras:
        done.append(_install(context, _listed(extras)))
    write_json(user_state() / (SKIPPED if skip else DONE), {"format": FORMAT})
    report = gate.run("doctor", {}, context) if doctor else None
    return {**probes(context), "done": done, "doctor": report}


def probes(context: Context) -> dict[str, bool]:
    from carl.workspace.diagnosing import chat_problem
    from carl.workspace.installing import is_installed

    project = find_project(context.cwd)
    with transaction() as db:
        (answered,) = db.execute("SELECT count(*) FROM consent").fetchone()
    return {
        "first_run_complete": (user_state() / DONE).is_file(),
        "camp_session": session.file().is_file(),
        "llm_provider_detected": chat_problem(context) is None,
        "training_extras_healthy": is_installed("train"),
        "project_config_present": bool(project and (project / CONFIG_NAME).is_file()),
        "consent_set": bool(answered),
        "context_present": bool(gate.run("context.list", {}, context)),
    }


def _store_key(context: Context, provider: str | None, base_url: str | None, key: str) -> str:
    from carl.workspace.key_check import check

    choice = choosing.require(context, provider)
    if not (name := choosing.PRESETS[choice.provider].key):
        raise _usage("The local provider has no key.", "Choose another provider.")
    check(context, _at(choice, base_url) if base_url else choice, key)
    stored = gate.run("secret.set", {"name": name, "value": key, "force": True}, context)
    place = "the system's keyring" if stored["key_kept_in"] == "keyring" else "a file of mode 0600"
    return f"{name} is stored encrypted, and the key to it is in {place}."


def _at(choice: choosing.Choice, base_url: str) -> choosing.Choice:
    """People write an address with /v1 and without."""
    url = base_url.rstrip("/")
    if choice.provider == "anthropic":
        return replace(choice, base_url=url.removesuffix("/v1"))
    return replace(choice, base_url=url if urlsplit(url).path else f"{url}/v1")


def _set_provider(context: Context, provider: str, given: dict[str, str | None]) -> str:
    file = settings_file.of_user()
    with settings_file.locked():
        before = settings_file.parsed(file)
        # An address that was meant for another provider must not be sent this one's key.
        same = before.get("provider", provider) == provider
        values = dict.fromkeys([] if same else configuring.OF_A_PROVIDER, None)
        chosen = {"provider": provider} | {name: it for name, it in given.items() if it}
        settings_file.change(file, {**values, **chosen})
    for name in chosen:
        configuring.warn_if_not_in_force(context, name, file)
    key = choosing.KEY_NAMES.get(provider)
    if key and not choosing.has_key(key) and "base_url" not in settings_file.parsed(file):
        hint = f"Export it, or store it with `carl secret set {key}`."
        context.warn_of(CarlError("carl.llm.no_key", f"There is no {key} yet.", hint))
    return f"Chat uses {', '.join(chosen.values())}."


def _set_consent(context: Context, on: Sequence[str]) -> str:
    for flag in consents.FLAGS:
        gate.run("consent.set", {"flag": flag, "value": "on" if flag in on else "off"}, context)
    given = [flag for flag in consents.FLAGS if flag in on]
    return f"Consent is on for {', '.join(given)}." if given else "Every consent flag is off."


def _install(context: Context, extras: Sequence[str]) -> str:
    from carl.workspace import installing

    if not (wanted := [each for each in extras if not installing.is_installed(each)]):
        return f"Already installed: {', '.join(extras)}."
    installing.install(context, wanted)
    return f"Installed: {', '.join(wanted)}."
