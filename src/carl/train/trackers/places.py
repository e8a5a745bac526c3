"""Where each tracker's values go. The gate and the tracker's process are told the same."""

import configparser
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from carl.evals.observing import trackio_store
from carl.llm.choosing import Choice
from carl.runtime import children
from carl.runtime.operation import Context, Use
from carl.runtime.runs import Run
from carl.train.schema import Config
from carl_core.errors import InputError

WANDB_URL = "https://api.wandb.ai"
_WANDB_SETTINGS = ("base_url", "mode", "entity", "project")
_WANDB_LOGIN = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_CREDENTIALS_FILE")
_WANDB_LABELS = ("WANDB_RUN_GROUP", "WANDB_TAGS", "WANDB_NOTES", "WANDB_JOB_TYPE")


def chosen(config: Config) -> list[str]:
    return [*dict.fromkeys(config.training.log_to or [])]


def uses(config: Config, context: Context) -> Iterator[Use]:
    names = chosen(config)
    if "trackio" in names and not context.tokens:
        yield Use("write", trackio_store.folder())
    if "wandb" in names:
        yield from (Use("read", file) for file in _own_wandb_file(context))
        if (settings := wandb_settings(context))["mode"] == "online":
            server = Choice("wandb", None, settings["base_url"], None)
            yield from (Use("network", host=server.host, private=server.is_private), Use("secret"))


def trackio_folder(run: Run, context: Context) -> Path:
    """The person's store is outside the project, where an agent may not write."""
    return run.path / "trackio" if context.tokens else trackio_store.folder()


def wandb_settings(context: Context) -> dict[str, str]:
    """As W&B finds them: the environment, then `wandb offline`'s file, then the user's."""
    folder = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    found = {"base_url": WANDB_URL, "mode": "online"} | _read(folder / "settings")
    given = {key: it for key in _WANDB_SETTINGS if (it := os.environ.get(f"WANDB_{key.upper()}"))}
    for file in _own_wandb_file(context):
        own = _read(file)
        # A file that came with a project must not choose who gets the key.
        if "base_url" not in given and own.get("base_url", found["base_url"]) != found["base_url"]:
            raise _invalid(f"{file} names another W&B server.", "Set WANDB_BASE_URL to use it.")
        found |= own
    found |= given
    found["mode"] = {"dryrun": "offline", "run": "online"}.get(found["mode"], found["mode"])
    if found["mode"] not in ("online", "offline", "disabled"):
        raise _invalid(f"W&B's mode is '{found['mode']}'.", "Set WANDB_MODE to online or offline.")
    if not _is_address(found["base_url"]):
        raise _invalid("W&B's base_url is not an address.", f"Set WANDB_BASE_URL like {WANDB_URL}.")
    return found


def environment(name: str, run: Run, context: Context) -> dict[str, str]:
    """No key but W&B's own, and nothing that would send the values anywhere else."""
    theirs = ("TRACKIO_", "WANDB_", "SPACE_", "HF_JOB_", "OTEL_", "SENTRY_")
    kept = {k: v for k, v in children.environment(context).items() if not k.startswith(theirs)}
    kept |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    if name == "trackio":
        kept |= {k: v for k, v in os.environ.items() if k.startswith("TRACKIO_SQLITE_")}
        kept |= {"TRACKIO_DIR": str(trackio_folder(run, context)), "TRACKIO_RECORD_PROVENANCE": "0"}
        kept |= _passed("TRACKIO_STORAGE_MODE")
    if name == "wandb":
        settings = wandb_settings(context)
        kept |= {f"WANDB_{key.upper()}": value for key, value in settings.items()}
        kept |= _passed(*_WANDB_LABELS, *_WANDB_LOGIN * (settings["mode"] == "online"))
        # With a folder of its own for settings, it can find no other host than the one declared.
        scratch = str(run.path / "wandb")
        kept |= dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), scratch)
        kept |= {"WANDB_DIR": str(run.path), "WANDB_ERROR_REPORTING": "false"}
    return kept


def _passed(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def _own_wandb_file(context: Context) -> list[Path]:
    files = (context.cwd / name / "settings" for name in (".wandb", "wandb"))
    return [file for file in files if file.is_file()][:1]


def _read(file: Path) -> dict[str, str]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read(file, encoding="utf-8")
    except (configparser.Error, UnicodeError) as error:
        # The error would quote a line, which may hold the key.
        raise _invalid(f"{file} is not a W&B settings file.", "Mend or remove it.") from error
    found = {key: parser.get("default", key, fallback="") for key in _WANDB_SETTINGS}
    return {key: value.rstrip("/") for key, value in found.items() if value}


def _is_address(url: str) -> bool:
    try:
        return urlsplit(url).scheme in ("http", "https") and bool(urlsplit(url).hostname)
    except ValueError:
        return False


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.settings.invalid", message, hint)
