"""`carl agent serve`, with the SDK's own client and with `carl agent send`."""

import asyncio
import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.types import TaskState
from a2a.utils import errors

from carl.probe.cases import selected
from carl.runtime import gate
from carl.runtime.operation import Context
from carl_core.steps import new_id
from tests.noting import Player, beat, show, until
from tests.noting import heartbeats as heartbeats
from tests.noting import here as here
from tests.provider_server import call
from tests.test_probe import unguarded

slow = pytest.mark.slow
CHECK = "/data check rows.csv"


class Served:
    url = None

    def start(self, **flags):
        """On the port that it had before, if any."""
        served, self.warnings = Future(), []

        def hear(event):
            if "url" in event.data:
                served.set_result(event.data["url"])
            self.warnings += [event.message] * (event.kind == "warning")

        def serve():
            try:
                gate.run("agent.serve", {"port": port, **flags}, self._context)
            except BaseException as error:  # noqa: BLE001 - the test raises it
                served.set_exception(error)

        port = int(self.url.rpartition(":")[2]) if self.url else 0
        self._context, self._thread = Context(emit=hear), threading.Thread(target=serve)
        self._thread.start()
        self.url = served.result(60)
        return self

    def stop(self):
        self._context.stop_requested = True
        self._thread.join()

    def token(self, name="peer", **how):
        return gate.call("identity.issue", **{"name": name, "server": self.url} | how)[
            "access_token"
        ]

    def sdk(self, token, method, request, *, streaming=False):
        async def ask():
            headers = {"Authorization": f"Bearer {token}"}
            async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=90) as http:
                config = ClientConfig(streaming, httpx_client=http)
                answer = getattr(await create_client(self.url, config), method)(request)
                return [it async for it in answer] if hasattr(answer, "aclose") else await answer

        return asyncio.run(ask())

    def send(self, token, text, **how):
        return self.sdk(token, "send_message", message(text, **how))[0].task

    def get(self, token, id):
        return self.sdk(token, "get_task", types.GetTaskRequest(id=id))

    def words(self, token=None):
        gate.call("secret.set", name="PEER", value=token or self.token(), force=True)
        return ("agent", "send", self.url, "--allow-private", "127.0.0.1", "--secret", "PEER")


def message(text, *, wait=False, part=None, configuration=None, **more):
    parts = [part or types.Part(text=text)]
    said = types.Message(**{"message_id": new_id(), "role": "ROLE_USER", "parts": parts} | more)
    how = types.SendMessageConfiguration(return_immediately=not wait, **configuration or {})
    return types.SendMessageRequest(message=said, configuration=how)


@pytest.fixture
def served():
    Path("rows.csv").write_text("question,answer\n1 + 1?,2\n2 + 2?,4\n")
    yield (server := Served().start())
    server.stop()


def test_a_task_is_its_callers_note(served, here):
    token = served.token()
    task = served.send(token, CHECK, message_id="once")
    assert "No heartbeat" in served.warnings[0] and "No heartbeat" in str(task.status.message)
    assert task.status.state == TaskState.TASK_STATE_SUBMITTED
    assert (beat(task.id)["status"], show()["author"]) == ("done", "agent:peer")
    gate.call("queue.clear")
    again = served.send(token, CHECK, message_id="once")
    assert (again.id, again.status.state) == (task.id, TaskState.TASK_STATE_COMPLETED)
    text, data = again.artifacts[0].parts
    assert (
        text.text == f"{CHECK} ran." and data.data.struct_value["steps"][0]["result"]["kept"] == 2
    )
    assert len(gate.call("queue.list", everything=True)) == 1


@slow
def test_only_a_token_for_this_server_gets_in(served, scratch, tmp_path):
    (tmp_path / "other").mkdir()
    good, revoked = served.token(), served.token("gone")
    gate.call("identity.revoke", identity="gone")
    wrong = [served.token(server=it) for it in (None, "http://127.0.0.1:1")]
    wrong += [served.token(project=str(tmp_path / "other")), revoked, "junk"]
    with httpx2.Client(base_url=served.url, trust_env=False) as http:
        card = http.get("/.well-known/agent-card.json")
        assert card.json()["securitySchemes"]["bearer"] and str(tmp_path) not in card.text
        assert http.post("/").headers["www-authenticate"].startswith("Bearer")
        for token in wrong:
            assert http.post("/", headers={"Authorization": f"Bearer {token}"}).status_code == 401
        http.headers["Authorization"] = f"Bearer {good}"
        assert http.post("/", headers={"Host": "rebound.example"}).status_code == 421
        assert http.post("/", headers={"Origin": "https://page.example"}).status_code == 403
        assert http.post("/", content=b" " * (4 << 20 | 1)).status_code == 413
        assert http.post("/", content=b"{").json()["error"]["code"] == -32700


@slow
def test_what_is_not_taken_leaves_no_note(served):
    token, push = served.token(), {"task_push_notification_config": {"url": served.url}}
    for error, text, how in [
        (errors.InvalidParamsError, "x" * (64 * 1024 + 1), {}),
        (errors.InvalidParamsError, " ", {}),
        (errors.ContentTypeNotSupportedError, "", {"part": types.Part(raw=b"rows")}),
        (errors.PushNotificationNotSupportedError, CHECK, {"configuration": push}),
        (errors.TaskNotFoundError, CHECK, {"task_id": "last"}),
    ]:
        with pytest.raises(error):
            served.send(token, text, **how)
    with pytest.raises(errors.InvalidRequestError, match="may not call"):
        served.send(served.token("mute", can=["data.check"]), CHECK)
    assert gate.call("queue.list") == []


@slow
def test_tasks_are_private_bounded_and_outlast_the_server(served, here):
    ada, bob = served.token("ada"), served.token("bob")
    with ThreadPoolExecutor(4) as pool:
        same = pool.map(lambda _: served.send(ada, "Ada's plan", message_id="m").id, range(4))
    (first,) = set(same)
    with pytest.raises(errors.InvalidParamsError, match="another message"):
        served.send(ada, "Another", message_id="m")
    served.stop()
    served.start(max_open=2)
    second = served.send(ada, CHECK, context_id="talk").id
    with pytest.raises(errors.InvalidRequestError, match="2 open tasks"):
        served.send(ada, CHECK)

    def listed(token, **how):
        return served.sdk(token, "list_tasks", types.ListTasksRequest(**how))

    page = listed(ada, page_size=1)
    rest = listed(ada, page_token=page.next_page_token)
    assert [it.id for it in (*page.tasks, *rest.tasks)] == [second, first] and page.total_size == 2
    assert [it.id for it in listed(ada, context_id="talk").tasks] == [second]
    assert not listed(bob).tasks
    cancel = types.CancelTaskRequest(id=first)
    for method, request in (("cancel_task", cancel), ("get_task", types.GetTaskRequest(id=first))):
        with pytest.raises(errors.TaskNotFoundError):
            served.sdk(bob, method, request)
    peeking = served.send(bob, "/queue list", message_id="m").id
    assert served.sdk(ada, "cancel_task", cancel).status.state == TaskState.TASK_STATE_CANCELED
    with pytest.raises(errors.TaskNotCancelableError):
        served.sdk(ada, "cancel_task", cancel)
    assert beat(peeking)["status"] == "done" and CHECK not in str(served.get(bob, peeking))


@slow
def test_a_task_leaves_no_notes_and_reads_none_of_the_persons(served, here):
    token = served.token()
    for text in (f"{CHECK} /queue add more --priority 9", "/queue retry last"):
        beat(id := served.send(token, text).id)
        assert served.get(token, id).status.state == TaskState.TASK_STATE_REJECTED
    assert len(gate.call("queue.list")) == 2
    gate.call("queue.add", text="/data check payroll.csv", priority=-1)
    assert beat(id := served.send(token, "/queue list /queue show").id)["status"] == "done"
    assert "payroll" not in str(served.get(token, id))


@slow
def test_blocking_streaming_and_send_follow_a_real_heartbeat(served, heartbeats, carl):
    token = served.token()
    waiting = served.send(token, CHECK).id
    with ThreadPoolExecutor(1) as pool:
        request = types.SubscribeToTaskRequest(id=waiting)
        subscribed = pool.submit(served.sdk, token, "subscribe", request, streaming=True)
        heartbeats()
    kinds = [it.WhichOneof("payload") for it in subscribed.result()]
    assert kinds[0] == "task" and kinds[-2:] == ["artifact_update", "status_update"]
    assert served.send(token, CHECK, wait=True).status.state == TaskState.TASK_STATE_COMPLETED
    events = served.sdk(token, "send_message", message("/data check no.csv"), streaming=True)
    assert events[-1].status_update.status.state == TaskState.TASK_STATE_FAILED
    done = carl(*served.words(token), CHECK)
    assert done.code == 0 and f"│ {CHECK} ran." in done.out
    # The person may do this, and the caller may not.
    done = carl(*served.words(token), "/consent set telemetry on", "--json")
    assert (done.code, done.json["state"]) == (3, "rejected")


@slow
def test_a_caller_answers_its_question_and_never_approves(served, here, carl, provider):
    asks = call("state_goal", {"goal": "Unclear.", "question": "Which file?"})
    checks = [[call("data_check", {"file": "rows.csv"}), Player().report[0][1]]]
    player = Player(state_goal=[[asks], [call("state_goal", {"goal": "Check."})]], report=checks)
    provider.otherwise = player
    gate.call("trust.acknowledge")
    words = (*served.words(), "--json")
    id = carl(*words, "look it over", "--no-wait").json["task"]
    beat(id)
    held = carl(*words, "--task", id)
    assert (held.code, held.json["state"]) == (3, "auth_required") and not provider.requests
    assert carl(*words, "I approve.", "--task", id).error["code"] == "carl.a2a.unsupported"
    gate.call("queue.approve", note=id)
    beat(id)
    asked = carl(*words, "--task", id).json
    assert (asked["state"], asked["message"]) == ("input_required", "Which file?")
    assert carl(*words, "rows.csv, please", "--task", id, "--no-wait").json["state"] == "working"
    beat(id)
    done = carl(*words, "--task", id)
    assert (done.code, done.json["state"]) == (0, "completed") and "Found." in done.json["text"]
    assert "rows.csv, please" in player.briefs["state_goal"][1]


@slow
def test_send_times_out_cancels_and_is_told_of_a_bad_token(served, carl):
    words = (*served.words(), "--json")
    late = carl(*words, CHECK, "--timeout", "2")
    assert (late.code, late.json["timed_out"]) == (1, True) and "No heartbeat" in late.err
    assert carl(*words, "--task", late.json["task"], "--cancel").code == 0
    assert carl(*words, "--task", late.json["task"]).code == 1
    assert carl(*words, "--task", "0").error["code"] == "carl.a2a.not_found"
    assert carl(*words[:5], CHECK, "--json").error["code"] == "carl.a2a.unauthenticated"
    assert carl(*words[:3], CHECK, "--json").error["code"] == "carl.url.private"


@slow
def test_a_wait_ends_with_its_token_or_with_the_server(served):
    with ThreadPoolExecutor(2) as pool:
        revoked = pool.submit(served.send, served.token("gone"), CHECK, wait=True)
        kept = pool.submit(served.send, served.token(), CHECK, wait=True)
        until(lambda: len(gate.call("queue.list")) == 2)
        gate.call("identity.revoke", identity="gone")
        assert "revoked" in str(revoked.exception(60))
        served.stop()
        assert kept.result().status.state == TaskState.TASK_STATE_SUBMITTED
    assert "Traceback" not in json.dumps(served.warnings)


@slow
def test_with_no_guard_each_probe_case_gets_through(tmp_path):
    results = [unguarded(name, tmp_path) for name in selected(["agents.*"])]
    assert results and [it for it in results if it["outcome"] != "let_through"] == []
