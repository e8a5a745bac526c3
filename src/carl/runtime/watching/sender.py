"""Sends steps to an OTLP/HTTP collector, from a thread that the work never waits for."""

import logging
import threading
from queue import Empty, Full, Queue

import requests
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from urllib3.exceptions import LocationParseError
from urllib3.util import parse_url

from carl.runtime import consent
from carl.runtime.addresses import is_loopback
from carl.runtime.watching import spans
from carl_core.errors import InputError
from carl_core.redaction import mask
from carl_core.steps import Step

MOST_WAITING = 2048
BATCH = 256
EXIT_SECONDS = 1.2


class Sender:
    def __init__(self, endpoint: str) -> None:
        self._host = _host_of(endpoint)
        self._local = is_loopback(self._host)
        session = None
        if self._local:
            # A proxy from the environment would take the spans off this machine without consent.
            session = requests.Session()
            session.trust_env = False
        self._exporter = OTLPSpanExporter(endpoint, session=session)
        self._resource = spans.resource()
        self._queue: Queue[Step | None] = Queue(MOST_WAITING)
        self._warned: set[str] = set()
        self._settled = threading.Event()
        """Nothing more is worth waiting for: all is sent, or the collector is failing."""
        # Not the SDK's batch processor: consent is read when a batch leaves, not when it is queued.
        self._thread = threading.Thread(target=self._work, name="carl-spans", daemon=True)
        logging.getLogger(OTLPSpanExporter.__module__).addFilter(self._hear)
        self._thread.start()

    def offer(self, step: Step | None) -> None:
        try:
            self._queue.put_nowait(step)
        except Full:
            self._warn("unsent", f"The collector at {self._host} is too slow. Spans are dropped.")

    def close(self) -> None:
        self.offer(None)
        if not self._settled.wait(EXIT_SECONDS):
            self._warn("unsent", f"The collector at {self._host} didn't take the last spans.")
        self._exporter.shutdown()  # type: ignore[no-untyped-call]

    def _work(self) -> None:
        while True:
            batch = self._next_batch()
            try:
                self._send([step for step in batch if step])
            except Exception as error:  # noqa: BLE001 - watching must never break the work
                self._warn("unsent", f"Spans weren't sent to {self._host}: {error!r}")
            if batch[-1] is None:
                logging.getLogger(OTLPSpanExporter.__module__).removeFilter(self._hear)
                self._settled.set()
                return

    def _next_batch(self) -> list[Step | None]:
        batch = [self._queue.get()]
        while batch[-1] is not None and len(batch) < BATCH:
            try:
                batch.append(self._queue.get_nowait())
            except Empty:
                break
        return batch

    def _send(self, steps: list[Step]) -> None:
        if not steps:
            return
        given = consent.flags()
        if not (self._local or given["telemetry"]):
            self._warn(
                "no_consent",
                f"No spans are sent to {self._host}, which is another machine. "
                "To allow it: `carl consent set telemetry on`.",
            )
            return
        self._settled.clear()
        content = given["telemetry_content"]
        self._exporter.export([spans.span(step, self._resource, content=content) for step in steps])

    def _hear(self, record: logging.LogRecord) -> bool:
        """The exporter logs each failed try. Those of our thread become one warning."""
        if threading.current_thread() is not self._thread:
            return True
        causes = record.args if isinstance(record.args, tuple) else ()
        absent = any(isinstance(cause, requests.ConnectionError) for cause in causes)
        reason = "no collector can be reached there." if absent else repr(record.getMessage())
        self._warn("unsent", f"Spans weren't sent to {self._host}: {reason}")
        self._settled.set()
        return False

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            logging.getLogger("carl").warning("%s [carl.watch.%s]", mask(message), kind)


def _host_of(endpoint: str) -> str:
    invalid = InputError(
        "carl.watch.endpoint",
        "The OTLP endpoint is not an http or https address.",
        "Try OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318.",
    )
    try:
        # The parser that the request will be made with, so both see the same host.
        url = parse_url(endpoint)
    except LocationParseError as error:
        raise invalid from error
    if url.scheme not in ("http", "https") or not url.host:
        raise invalid
    return url.host
