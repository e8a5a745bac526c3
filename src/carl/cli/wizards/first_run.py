"""`carl init` at a terminal. Each answer takes effect at once, so leaving loses nothing."""

import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from carl.cli.wizards import asking
from carl.cli.wizards.asking import run, say
from carl.runtime import consent
from carl.runtime.extras import EXTRAS
from carl.runtime.project import find_project
from carl_core.errors import CarlError, Interrupted

PROVIDERS = {
    "anthropic": "Claude, with an API key",
    "openai": "OpenAI, or any server that speaks its protocol",
    "openrouter": "Many models, with one API key",
    "ollama": "Your own Ollama server",
    "llamacpp": "Your own llama.cpp server",
    "vllm": "Your own vLLM server",
    "local": "A small model in this process. No account; needs the train extra",
}
HOSTED = ("anthropic", "openai", "openrouter")
PURPOSES = {
    "train": "Training, evaluation and local chat. PyTorch can take several GB",
    "data": "Excel, Parquet and Hub datasets",
    "serve": "Serving adapters through OpenAI's API",
    "pdf": "PDF documents as context for the agent",
    "curate": "Cleaning and de-duplicating datasets",
    "gguf": "Export for llama.cpp and Ollama",
    "quantize": "Training on 4-bit weights",
    "research": "The tuner, and a sweep's plot as an image; part of train",
    "evolve": "Evolving prompts; part of train",
    "autonomy": "Sticky notes in prose; part of train",
    "inspect": "Inspect AI's tasks, and scoring the agent",
    "browser": "A browser for the agent; it uses your Chromium or Chrome",
    "mcp": "MCP: offering CARL's tools, and using other servers'",
    "a2a": "A2A: taking tasks from other agents, and sending them",
    "claude": "CARL's gate around the Claude Agent SDK's tools",
    "trl": "Training with TRL",
    "tinker": "Training on Tinker's service",
    "atropos": "Training on Atropos's environments",
    "ray": "Training on a Ray cluster",
    "trackio": "Logging runs to Trackio",
    "tensorboard": "Logging runs to TensorBoard",
    "wandb": "Logging runs to Weights & Biases",
    "watch": "OpenTelemetry and Prometheus",
    "camp": "Serving a team's camp; signing in to one needs no extra",
    "wallet": "Paying over x402",
}
_KEPT = "What you answered is kept. `carl init` goes on from there."


def offer(cwd: Path) -> None:
    say("Welcome to CARL. A few questions set it up, and each can be passed over.")
    with asking.leaving_with("`carl init --skip` stops this question."):
        if not asking.confirm("Set it up now?", default=True):
            _apply(cwd, skip=True)
            say("Skipped. `carl init` sets it up whenever you like.")
            return
    set_up(cwd, {})


def set_up(cwd: Path, flags: dict[str, Any]) -> None:
    given = {name: value for name, value in flags.items() if value and name != "doctor"}
    steps = {"provider": _provider, "extras": _extras, "consent": _consent, "sample": _sample}
    with asking.leaving_with(_KEPT):
        if given:
            _apply(cwd, **given)
        for name, step in steps.items():
            if name not in given:
                _until_done(step, cwd)
        _apply(cwd, yes=True)
        if flags.get("doctor") or asking.confirm("Check the installation with `carl doctor`?"):
            asking.show("doctor", run(cwd, "doctor"))
    say("CARL is set up. `carl config show` lists the settings, and `carl init` changes them.")


def _until_done(step: Callable[[Path], None], cwd: Path) -> None:
    while True:
        try:
            return step(cwd)
        except Interrupted:
            raise
        except CarlError as error:
            asking.complain(error)
            if not asking.confirm("Try that again?", default=True):
                return None


def _apply(cwd: Path, **arguments: Any) -> None:
    for line in run(cwd, "init", **arguments)["done"]:
        say(line)


def _provider(cwd: Path) -> None:
    settings = {name: it["value"] for name, it in run(cwd, "config.show")["settings"].items()}
    stored = {each["name"] for each in run(cwd, "secret.list")}
    keyed = (each for each in HOSTED if os.environ.get(key_name(each)) or key_name(each) in stored)
    current = settings["provider"] or next(keyed, None)
    details = filter(None, [current, settings["chat_model"], settings["base_url"]])
    keep = {"keep": ", ".join(details)} if current else {}
    if current in HOSTED and key_name(current) in stored:
        keep["key"] = f"Keep that, and replace the stored {key_name(current)}"
    later = {} if current else {"later": "Slash commands work with no chat model"}
    provider = asking.select("Who should answer in chat?", keep | PROVIDERS | later)
    if provider not in PROVIDERS:
        lacking = current in HOSTED and not (settings["base_url"] or key_name(current) in stored)
        if lacking or provider == "key":
            _with_key(cwd, key_name(str(current)), stored)
        return
    before = settings if provider == current else {}
    asked = {
        "chat_model": asking.text("Model (empty for the usual):", before.get("chat_model") or "")
    }
    if provider not in ("anthropic", "openrouter", "local"):
        prompt = "Address (empty for the usual):"
        typed = asking.text(prompt, before.get("base_url") or "")
        # Only an address with a port is guessed at: a hosted service's key must not go in clear.
        asked["base_url"] = f"http://{typed}" if re.match(r"[\w.-]+:\d", typed) else typed
    for name in (each for each, value in asked.items() if before.get(each) and not value):
        run(cwd, "config.set", name=name, unset=True)
    chosen = {"provider": provider, "model": asked["chat_model"], "base_url": asked.get("base_url")}
    if not (provider in HOSTED and _with_key(cwd, key_name(provider), stored, **chosen)):
        _apply(cwd, **chosen)


def key_name(provider: str) -> str:
    return f"{provider.upper()}_API_KEY"


def _with_key(cwd: Path, name: str, stored: set[str], **chosen: str | None) -> bool:
    """Whether a key was taken, and `chosen` applied with it."""
    if os.environ.get(name):
        say(f"{name} is set in your environment, so CARL uses that. To change it, change it there.")
        return False
    while key := asking.hidden(f"{name} (Enter {'keeps yours' if name in stored else 'skips'}):"):
        try:
            _apply(cwd, key=key, **chosen)
        except CarlError as error:
            if error.code != "carl.llm.bad_key":
                raise
            asking.complain(error)
        else:
            return True
    return False


def _extras(cwd: Path) -> None:
    have = [extra for extra, modules in EXTRAS.items() if all(map(find_spec, modules))]
    if have:
        say(f"Extras that are installed: {', '.join(have)}.")
    labels = {extra: PURPOSES.get(extra, "") for extra in PURPOSES | EXTRAS if extra not in have}
    if labels and (wanted := asking.several("Install any extras?", labels, checked=())):
        _apply(cwd, extras=wanted)


def _consent(cwd: Path) -> None:
    on = [flag for flag, given in run(cwd, "consent.show").items() if given]
    chosen = asking.several("What may leave this machine?", consent.LEAVING, on)
    _apply(cwd, consent=chosen + [flag for flag in on if flag not in consent.LEAVING] or ["none"])


def _sample(cwd: Path) -> None:
    there = find_project(cwd) or (cwd / "carl-sample").exists()
    if asking.confirm("Make a sample project, which routes support tickets?", default=not there):
        folder = asking.text("In which folder?", "carl-sample") or "carl-sample"
        _apply(cwd, sample=folder)
        say("Run `carl train` there to try it.")
