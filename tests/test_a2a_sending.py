"""`carl agent send`, to an agent that is made of the SDK's parts and none of ours."""

import asyncio
import json
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
from a2a import types
from a2a.client.card_resolver import parse_agent_card
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse

from carl.runtime import gate, trace
from carl.runtime.listening import Listener
from carl.runtime.operation import Context
from carl_core.errors import Refused
from tests.test_a2a_cards import card

pytestmark = pytest.mark.slow
TOKEN = "tok-7d1c9b20e4aa51"


class Echo(AgentExecutor):
    async def execute(self, context, queue):
        text = context.get_user_input()
        if text == "hello":
            return await queue.enqueue_event(new_text_message(f"Hi\x1b[2J\nState  {TOKEN}"))
        if not (task := context.current_task):
            await queue.enqueue_event(task := new_task_from_user_message(context.message))
        updater = TaskUpdater(queue, task.id, task.context_id)
        if text == "ask":
            return await updater.requires_input(new_text_message("Which city?"))
        await updater.start_work(new_text_message("Looking\x1b[2J up"))
        await asyncio.sleep(0.6)
        if text == "fail":
            return await updater.failed(new_text_message("No sky."))
        said = "é" * int(text) if text.isdecimal() else text.upper()
        await updater.add_artifact([types.Part(text=said)])
        return await updater.complete()

    async def cancel(self, context, queue):
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


class Stranger:
    def __init__(self, stack, points_to=None, streaming=True, binding="JSONRPC", answer=None):
        listener = stack.enter_context(Listener("test", ("127.0.0.1", 0)))
        self.url, self.heard = listener.url, []
        document = card(url=points_to or self.url, capabilities={"streaming": streaming})
        document["supportedInterfaces"][0]["protocolBinding"] = binding
        own = parse_agent_card(document)
        handler = DefaultRequestHandler(Echo(), InMemoryTaskStore(), own)
        routes = [*create_agent_card_routes(own), *create_jsonrpc_routes(handler, "/")]
        inner = Starlette(routes=[*routes, *create_rest_routes(handler)])

        async def app(scope, receive, send):
            if scope["type"] == "http":
                self.heard.append((scope["method"], dict(scope["headers"]).get(b"authorization")))
            await (answer if answer and scope.get("method") == "POST" else inner)(
                scope, receive, send
            )

        context = Context()
        thread = threading.Thread(target=listener.serve, args=(context, app))
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, context, "stop_requested", True)

    @property
    def tokens(self):
        return {token for _, token in self.heard if token}


@pytest.fixture
def stranger():
    gate.call("secret.set", name="SKY", value=TOKEN)
    with ExitStack() as stack:
        yield lambda **how: Stranger(stack, **how)


@pytest.fixture
def send(carl):
    return lambda *words: carl("agent", "send", *words, "--allow-private", "127.0.0.1")


@pytest.mark.parametrize("how", [{}, {"streaming": False}, {"binding": "HTTP+JSON"}])
def test_a_task_is_followed_to_its_end(stranger, send, how):
    sky = stranger(**how)
    done = send(sky.url, "rain?", "--secret", "SKY", "--json")
    assert (done.code, done.json["state"], done.json["text"]) == (0, "completed", "RAIN?")
    assert "Looking" in done.err and "\x1b" not in done.err
    assert sky.heard[0] == ("GET", None) and sky.tokens == {f"Bearer {TOKEN}".encode()}
    failed = send(sky.url, "fail")
    assert failed.code == 1 and "No sky." in failed.out
    asked = send(sky.url, "ask", "--json")
    assert (asked.code, asked.json["message"]) == (3, "Which city?")
    assert send(sky.url, "oslo", "--task", asked.json["task"], "--json").json["text"] == "OSLO"


def test_a_reply_is_bounded_and_stays_text(stranger, send):
    sky = stranger()
    shown = send(sky.url, "hello", "--secret", "SKY").out
    assert "│ State  [secret]" in shown and "\x1b" not in shown
    assert TOKEN not in repr(trace.steps())
    long = send(sky.url, "300000", "--json")
    assert len(long.out.encode()) < 64 * 1024 and long.json["whole"]
    gate.call("handle.write", handle=long.json["whole"], file="whole.json")
    whole = json.loads(Path("whole.json").read_bytes())
    assert len(whole["artifacts"][0]["parts"][0]["text"]) == 300000
    huge = send(sky.url, "3000000", "--json")
    assert huge.error["code"] == "carl.a2a.too_large" and huge.json["task"]


def test_a_token_goes_only_where_the_person_meant(stranger, send, carl, agent):
    other = stranger()
    pointing = stranger(points_to=other.url)
    done = send(pointing.url, "hello", "--secret", "SKY")
    assert done.code == 0 and "no token is sent" in done.err and other.heard
    gate.call("agent.register", source=pointing.url, allow_private=["127.0.0.1"])
    assert "no token is sent" in send("Weather", "hello", "--secret", "SKY").err
    redirecting = stranger(answer=RedirectResponse(other.url, 307))
    heard = len(other.heard)
    assert "redirects" in send(redirecting.url, "hello", "--secret", "SKY").err
    gate.call("secret.set", name="BOUND", value=f"{TOKEN}-2", origin=pointing.url)
    assert send(other.url, "hello", "--secret", "BOUND").code == 3
    assert other.heard[heard:] == [("GET", None)] and not other.tokens

    gate.call("agent.register", source=other.url, allow_private=["127.0.0.1"], replace=True)
    assert send("Weather", "hello", "--secret", "SKY").code == 0 and other.tokens


def test_an_agents_card_gets_no_token_of_the_persons(stranger, send, agent):
    sky = stranger()
    agent(approve=True).call("agent.register", source=sky.url, allow_private=["127.0.0.1"])
    assert "registered by an agent" in send("Weather", "hello", "--secret", "SKY").err
    assert not sky.tokens


def test_where_a_card_points_goes_before_the_policy(stranger, send, agent, scratch):
    other = stranger()
    pointing = stranger(points_to=other.url.replace("127.0.0.1", "localhost"))
    assert send(pointing.url, "hello", "--json").error["code"] == "carl.url.private"
    rule = 'forbid (principal is Agent, action, resource) when { resource.host == "localhost" };'
    (scratch / "p.cedar").write_text(f"{gate.call('ledger.policy.show')['text']}\n{rule}")
    gate.call("ledger.policy.set", file="p.cedar")
    with pytest.raises(Refused) as refused:
        agent(approve=True).call(
            "agent.send", agent=pointing.url, text="hello", allow_private=["127.0.0.1"]
        )
    assert refused.value.code == "carl.policy.denied" and not other.heard


@pytest.mark.parametrize(
    "body", [[], None, {}, {"result": 7}, {"result": {"task": {}}}, {"error": "no"}]
)
def test_an_answer_that_is_not_the_protocols_is_an_error(stranger, send, body):
    answer = JSONResponse({"jsonrpc": "2.0", "id": 1, **body} if isinstance(body, dict) else body)
    done = send(stranger(answer=answer).url, "hello", "--json")
    assert (done.code, done.error["code"]) == (1, "carl.a2a.failed")
