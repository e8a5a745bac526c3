"""Where steps are exported: to a collector, and to a camp. With neither, nothing is imported."""

import atexit
import logging
import os
import threading
from importlib import import_module
from typing import TYPE_CHECKING

from carl.runtime.project import user_state
from carl_core.errors import as_carl_error
from carl_core.steps import Forwarder, Step, forward_to

if TYPE_CHECKING:
    from carl.runtime.watching.sender import Sender

SWITCH = "AXON_FORWARD_DISABLED"

_lock = threading.Lock()
_tried = False
_sender: "Sender | None" = None
_to_camp: Forwarder | None = None
_warned: set[str] = set()


def is_disabled() -> bool:
    """For a camp."""
    return os.environ.get(SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off")


def install() -> None:
    """Called at the start of every operation. Whatever goes wrong is one warning."""
    _install_spans()
    if (user_state() / "camp" / "session.json").exists():
        _install_camp()


def _install_camp() -> None:
    global _to_camp
    try:
        # By name, since the camp's client is above the runtime.
        hook = import_module("carl.camp.forwarding.hook")
        hook.begin()
    except Exception as cause:  # noqa: BLE001 - watching must never break the work
        _warn_of_camp(cause)
        return
    _to_camp = hook.offer
    forward_to(_offer)


def _offer(step: Step) -> None:
    if to_camp := _to_camp:
        try:
            to_camp(step)
        except Exception as cause:  # noqa: BLE001 - nor may one exporter break the other
            _warn_of_camp(cause)
    if sender := _sender:
        sender.offer(step)


def _warn_of_camp(cause: Exception) -> None:
    error = as_carl_error(cause)
    if error.message not in _warned:
        _warned.add(error.message)
        logging.getLogger("carl").warning(
            "Steps aren't sent to the camp. %s %s [%s]", error.message, error.hint, error.code
        )


def _install_spans() -> None:
    global _tried, _sender
    if _tried or not (endpoint := _endpoint()):
        return
    with _lock:
        if _tried:
            return
        _tried = True
        try:
            _sender = _start(endpoint)
        except Exception as cause:  # noqa: BLE001 - watching must never break the work
            error = as_carl_error(cause)
            logging.getLogger("carl").warning(
                "No spans are sent. %s %s [%s]", error.message, error.hint, error.code
            )
            return
        forward_to(_offer)
        atexit.register(stop)


def stop() -> None:
    """Send the spans that wait, briefly. After this, `install` reads the environment again."""
    global _tried, _sender
    sender, _sender, _tried = _sender, None, False
    if sender:
        atexit.unregister(stop)
        forward_to(_offer if _to_camp else None)
        sender.close()


def _otlp(name: str) -> str:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}", "").strip()
    return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()


def _endpoint() -> str | None:
    if not (endpoint := _otlp("ENDPOINT")):
        return None
    exporters = (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").lower().replace(",", " ").split()
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true" or "otlp" not in exporters:
        return None
    whole = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "").strip()
    return whole or f"{endpoint.removesuffix('/')}/v1/traces"


def _start(endpoint: str) -> "Sender":
    from carl.runtime.extras import require_extra
    from carl_core.errors import InputError

    if (protocol := _otlp("PROTOCOL")) not in ("", "http/protobuf"):
        raise InputError(
            "carl.watch.protocol",
            f"The OTLP protocol {protocol!r} isn't supported.",
            "Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, and use the collector's port 4318.",
        )
    require_extra("watch")
    from carl.runtime.watching.sender import Sender

    return Sender(endpoint)
