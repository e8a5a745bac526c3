"""Spans, to a collector on loopback that decodes them; and metrics, over HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue
from urllib.request import ProxyHandler, build_opener

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from prometheus_client.parser import text_string_to_metric_families

from carl.runtime import extras, gate, registry, trace
from carl.runtime.addresses import is_loopback
from carl.runtime.operation import Context
from carl.runtime.watching import forwarding, metrics, sender
from carl_core.errors import CarlError, Refused
from carl_core.steps import Chain, Coherence, Step, new_id
from tests.conftest import COMMAND

ELSEWHERE = "http://collector.invalid:4318"
CONVENTIONS = {value for name, value in vars(gen_ai_attributes).items() if name[:6] == "GEN_AI"}


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.requests, self.status = Queue(), [], 200
        self.answering = threading.Event()
        self.answering.set()

    def next(self):
        span = self.spans.get(timeout=30)
        values = {each.key: each.value for each in span.attributes}
        return span, {key: getattr(v, v.WhichOneof("value")) for key, v in values.items()}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers, body))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in resource.scope_spans[0].spans:
                self.server.spans.put(span)
        if self.server.answering.is_set():
            self.send_response(self.server.status)
            self.send_header("Content-Length", "0")
            self.end_headers()
        self.server.answering.wait()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(monkeypatch):
    server = Collector()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name in [*os.environ]:
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
    monkeypatch.setattr(sender, "EXIT_SECONDS", 30)
    look_up = socket.getaddrinfo

    def only_loopback(host, *rest, **more):
        assert host == "127.0.0.1"
        return look_up(host, *rest, **more)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield server
    server.answering.set()
    forwarding.stop()
    server.shutdown()
    server.server_close()


def test_a_step_is_a_tool_span_with_true_times_and_no_content(collector, agent, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    bot = agent()
    collector.next()
    with pytest.raises(CarlError):
        bot.call("run.show", run="private-words")
    (step,), (span, found) = trace.steps(1), collector.next()
    assert (span.name, span.span_id.hex()) == ("execute_tool run.show", step.id)
    assert {key: value for key, value in found.items() if not key.startswith("carl.")} == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "run.show",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": step.id,
        "gen_ai.agent.name": "bot",
        "gen_ai.conversation.id": bot.session,
        "error.type": "carl.run.not_found",
    }
    assert span.status.code == span.status.STATUS_CODE_ERROR
    assert span.start_time_unix_nano / 1e9 == pytest.approx(step.time, abs=1e-5)
    assert span.end_time_unix_nano - span.start_time_unix_nano == round(step.duration * 1e9)
    path, headers, body = collector.requests[-1]
    assert (path, headers["x-team"], b"private-words" in body) == ("/v1/traces", "blue", False)


def test_a_chat_step_carries_its_usage_in_the_conventions(collector):
    forwarding.install()
    usage = {"input_tokens": 9, "output_tokens": 2, "cache_read_input_tokens": 5}
    with Chain("s", "agent:\ud800").step("reply") as draft:
        draft.details = {"provider": "anthropic", "model": "m", "usage": usage}
        draft.coherence = Coherence(kuramoto_r=0.9)
    span, found = collector.next()
    assert (span.name, found["gen_ai.usage.cache_read.input_tokens"]) == ("chat m", 5)
    assert (found["gen_ai.usage.input_tokens"], found["carl.coherence.kuramoto_r"]) == (9, 0.9)
    assert {key for key in found if not key.startswith("carl.")} <= CONVENTIONS


def test_another_host_and_content_need_consent_which_can_be_withdrawn(
    collector, monkeypatch, caplog
):
    # The collector stands in as the proxy, so the other host is never looked up or connected to.
    monkeypatch.setenv("http_proxy", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", ELSEWHERE)
    gate.call("run.list")
    gate.call("run.list")
    forwarding.stop()
    assert (collector.requests, caplog.text.count("carl consent set telemetry on")) == ([], 1)

    gate.call("consent.set", flag="telemetry", value="on")
    assert "gen_ai.tool.call.arguments" not in collector.next()[1]
    assert collector.requests[0][0] == f"{ELSEWHERE}/v1/traces"
    gate.call("consent.set", flag="telemetry_content", value="on")
    collector.next()
    with pytest.raises(CarlError):
        gate.call("run.show", run="hf_" + "a" * 34)
    assert json.loads(collector.next()[1]["gen_ai.tool.call.arguments"]) == {"run": "[secret]"}

    gate.call("consent.set", flag="telemetry", value="off")
    gate.call("run.list")
    forwarding.stop()
    assert collector.spans.empty()


def test_spans_for_loopback_pass_by_a_proxy(collector, monkeypatch):
    monkeypatch.setenv("http_proxy", collector.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"{collector.url}/own")
    gate.call("run.list")
    collector.next()
    assert collector.requests[0][0] == "/own"


def test_only_a_real_loopback_address_counts_as_one():
    assert all(map(is_loopback, ["localhost", "127.0.0.2", "[::1]"]))
    assert not any(map(is_loopback, ["localhost.invalid", "127.0.0.1.invalid", "0.0.0.0"]))


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "TRUE", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "carl.watch.protocol"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "4318", "carl.watch.endpoint"),
        (None, None, "carl.extra.missing"),
    ],
)
def test_what_cannot_be_sent_is_one_warning(collector, monkeypatch, caplog, name, value, warning):
    if name:
        monkeypatch.setenv(name, value)
    else:
        monkeypatch.setitem(extras.EXTRAS, "watch", ("not_installed",))
    assert gate.call("run.list") == gate.call("run.list") == []
    forwarding.stop()
    assert collector.requests == []
    assert [warning in record.getMessage() for record in caplog.records] == [True] * bool(warning)


@pytest.mark.parametrize("status", [500, None])
def test_a_failing_or_dead_collector_is_one_warning(collector, caplog, status):
    collector.status = status
    if status is None:
        collector.shutdown()
        collector.server_close()
    assert gate.call("run.list") == gate.call("run.list") == []
    forwarding.stop()
    assert ["carl.watch.unsent" in record.getMessage() for record in caplog.records] == [True]
    assert ("500" if status else "can be reached") in caplog.text


@pytest.mark.slow
def test_a_parent_in_another_process_and_a_collector_that_never_answers(
    collector, agent, monkeypatch
):
    bot = agent()
    collector.next()
    collector.answering.clear()
    # Were the exit to wait for the exporter, it would wait for a day.
    slow = {**os.environ, "CARL_IDENTITY": bot.token, "OTEL_EXPORTER_OTLP_TIMEOUT": "86400"}
    ended = subprocess.run(
        [COMMAND, "run", "list", "--json"], env=slow, capture_output=True, timeout=60
    )
    assert (ended.returncode, ended.stdout.strip()) == (0, b"[]")
    assert ended.stderr.count(b"carl.watch.unsent") == 1
    parent, _ = collector.next()
    collector.answering.set()
    with Chain(bot.session).within(trace.steps(1)[0].id).step("inner"):
        pass
    child, _ = collector.next()
    assert (child.trace_id, child.parent_span_id) == (parent.trace_id, parent.span_id)


def test_with_no_collector_nothing_heavy_is_imported():
    code = "import sys; from carl.runtime.watching.forwarding import install; install()\n"
    code += "assert not {'opentelemetry', 'requests', 'pydantic'} & set(sys.modules)"
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


def scrape(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {(s.name, *(s.labels[key] for key in sorted(s.labels))): s.value for s in samples}


@contextmanager
def serving():
    events = Queue()
    context = Context(emit=events.put)
    thread = threading.Thread(target=gate.run, args=["metrics.serve", {"port": 0}, context])
    thread.start()
    try:
        yield events.get(timeout=30).data["url"]
    finally:
        context.stop_requested = True
        thread.join()


def keep(action, outcome="ok", duration=0.3, **fields):
    trace.keep(Step(new_id(), "c", "agent:bot", action, 1.0, duration, outcome, **fields))


def test_metrics_follow_other_processes_steps_until_stopped(carl, scratch):
    keep("train", duration=0.5)
    command = [COMMAND, "metrics", "serve", "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=-1, stderr=-1, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            assert ("carl_coherence_kuramoto_r",) not in scrape(url)
            keep("train", duration=3, coherence=Coherence(0.8, 0.9))
            carl("run", "show", "nothing")
            registry.create(scratch, lambda run: None, status="gate_failed")
            found = scrape(url)
            taken = carl("metrics", "serve", "--port", url.split(":")[2].split("/")[0], "--json")
        finally:
            server.send_signal(signal.SIGTERM)
        assert json.load(server.stdout)["url"] == url
    assert (server.returncode, taken.error["code"]) == (0, "carl.metrics.port_taken")
    assert found["carl_steps_total", "train", "agent", "ok"] == 2
    assert found["carl_steps_total", "run.show", "person", "error"] == 1
    assert found["carl_step_duration_seconds_sum", "train", "agent", "ok"] == 3.5
    below = [
        found["carl_step_duration_seconds_bucket", "train", "agent", edge, "ok"]
        for edge in ("0.1", "0.5", "2.5", "+Inf")
    ]
    assert below == [0, 1, 1, 2]
    assert (found["carl_runs", "gate_failed"], found["carl_runs", "running"]) == (1, 0)
    assert found["carl_coherence_kuramoto_r",] == 0.9


def test_labels_are_bounded(monkeypatch):
    monkeypatch.setattr(metrics, "MOST_OTHER_ACTIONS", 2)
    keep("made.up", "schema_error")
    for action in ('odd"\n', "use.a", "use.b", "use.c", "train"):
        keep(action)
    samples = next(metrics.Steps().collect()).samples
    assert {each.labels["action"] for each in samples} == {"other", "use.a", "use.b", "train"}


PLUGIN = """
from prometheus_client import Gauge

def good():
    gauge = Gauge("gpu_heat", "", registry=None)
    gauge.set(70)
    return gauge

def clashing():
    return Gauge("carl_runs", "", registry=None)

class Failing:
    def collect(self):
        yield from Gauge("half_done", "", registry=None).collect()
        raise OSError("no sensor")
"""


def test_more_collectors_join_and_a_failing_one_spoils_nothing(scratch, monkeypatch, caplog):
    (scratch / "heat_plugin.py").write_text(PLUGIN)
    (info := scratch / "heat-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: heat\nVersion: 1\n")
    names = ("good", "clashing", "Failing", "absent")
    points = "".join(f"{name} = heat_plugin:{name}\n" for name in names)
    (info / "entry_points.txt").write_text(f"[carl.collectors]\n{points}")
    monkeypatch.syspath_prepend(scratch)
    with serving() as url:
        assert scrape(f"{url}?name[]=gpu_heat") == {("gpu_heat",): 70}
        found = scrape(url)
    assert [found["carl_collector_failures_total", name] for name in names] == [0, 2, 2, 1]
    assert (("carl_runs", "running") in found, ("half_done",) in found) == (True, False)
    assert caplog.text.count("no sensor") == 1


def test_an_agent_cannot_serve_metrics_and_a_bad_port_is_named(agent, carl):
    with pytest.raises(Refused):
        gate.run("metrics.serve", {"port": 0}, agent(approve=True).context(stop_requested=True))
    assert carl("metrics", "serve", "--port", "70000").code == 2
