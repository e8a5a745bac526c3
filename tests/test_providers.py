"""Both protocols, through their real SDKs, against a server that enforces their rules."""

import json
import socket
import threading
from dataclasses import asdict, replace
from decimal import Decimal
from email.utils import formatdate

import pytest

from carl.llm import choosing, discovery, meter, prices
from carl.llm.backend import Call
from carl.llm.link import Link
from carl.llm.openai_stream import Reading
from carl.llm.types import CONTEXT_OVERFLOW, Message, Request, Tool, ToolCall, Usage
from carl.runtime import gate
from carl.runtime.operation import Context
from carl_core import retry
from carl_core.errors import CarlError, Interrupted, Refused
from carl_core.steps import Chain
from tests.provider_server import KEY, KEY_NAMES, MODEL, call, calls, fail, hang, say

LOOK = Tool("look", "Looks at a file. " * 20, {"type": "object", "properties": {}})
HELLO = Message("user", "Hello")
both = pytest.mark.parametrize("name", ["anthropic", "openai"])


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(retry.random, "uniform", lambda low, high: 0)
    for variable in [*KEY_NAMES.values(), "ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"]:
        monkeypatch.delenv(variable, raising=False)


class Talk:
    def __init__(self, model=None, **budget):
        self.events, self.steps, self.charges, self.pieces = [], [], [], []
        self.context = Context(emit=self.events.append)
        choice, chain = choosing.require(self.context, None, model), Chain(keep=self.steps.append)
        self.model = choosing.connect(
            self.context, choice, chain=chain, on=self.charges.append, **budget
        )

    def ask(self, *messages, system="Be brief.", tools=(LOOK,), most=1000, listen=None):
        request = Request(system, messages or [HELLO], tools, most)
        return self.model.complete(request, "turn", listen or self.pieces.append)

    def error(self, *messages, **how):
        with pytest.raises(CarlError) as raised:
            self.ask(*messages, **how)
        return raised.value

    @property
    def warnings(self):
        return [each.data["code"] for each in self.events if each.kind == "warning"]


def saved(message):
    return Message.from_dict(json.loads(json.dumps(message.to_dict())))


def results(reply):
    return [Message("tool", "fine", call_id=each.id) for each in reply.message.calls]


def unset(monkeypatch, *names):
    for name in names or ("chat_model", "context_window", "input_price", "output_price"):
        monkeypatch.delenv(f"CARL_{name.upper()}")


@both
def test_a_tool_round_streams_reads_the_cache_and_is_charged_exactly(provider, name):
    provider.use(name)
    provider.script(calls(("look", {"a": "é"}), ("look", ""), text="Let me look."), say("Done."))
    talk = Talk()
    first = talk.ask()
    assert (first.stop, "".join(talk.pieces)) == ("tools", "Let me look.")
    assert len(talk.pieces) > 1
    assert [each.arguments for each in first.message.calls] == ['{"a": "\\u00e9"}', ""]
    second = talk.ask(HELLO, saved(first.message), *results(first))
    assert (second.stop, second.message.text) == ("end", "Done.")
    assert second.usage.cache_read_input_tokens == first.usage.total - first.usage.output_tokens
    rates = ("3", "15", "0.3", "3.75") if name == "anthropic" else ("3", "15", "3", "3")
    for charge, step, counted in zip(talk.charges, talk.steps, provider.usages, strict=True):
        assert asdict(charge.usage) == step.details["usage"] == counted
        parts = zip(asdict(charge.usage).values(), map(Decimal, rates), strict=True)
        assert charge.dollars == sum(n * rate for n, rate in parts) / 10**6
        assert (step.details["provider"], step.details["model"]) == (name, MODEL)
        assert "Hello" not in json.dumps(step.to_dict())


def test_a_round_of_many_calls_still_reads_the_cache_and_a_summary_writes_none(provider):
    provider.script(calls(*[("look", {"n": n}) for n in range(30)]), say("Done."), say("Short."))
    talk = Talk()
    first = talk.ask()
    second = talk.ask(HELLO, first.message, *results(first))
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens
    assert talk.ask(tools=()).usage.cache_creation_input_tokens == 0


@both
def test_any_history_makes_a_valid_request(provider, name):
    provider.use(name)
    provider.otherwise = say("Fine.")
    raw = ["", '{"a": "cut', "[1]", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', "[" * 9999]
    ids = ["functions.look:0", "same", "same", "", "x" * 99, "é", "last"]
    made = tuple(ToolCall(id, "no such.tool", it) for id, it in zip(ids, raw, strict=True))
    history = [
        Message("assistant", "First?"),
        *(Message("user", "a \udcff"), Message("user", " ")),
        *(Message("assistant", "Partly"), Message("assistant", "\n", made)),
        *(Message("tool", "", call_id=id, is_error=True) for id in ids[:-1]),
        *(HELLO, Message("tool", "orphan", call_id="gone")),
    ]
    talk = Talk()
    assert talk.ask(*history).message.text == talk.ask(*history).message.text == "Fine."
    assert provider.requests[0] == provider.requests[1]


@both
def test_stop_reasons_and_cut_off_arguments_come_up_as_they_are(provider, name):
    provider.use(name)
    provider.script(call("look", {"path": "a" * 99}), say("No.", stop="refusal"))
    talk = Talk()
    cut = talk.ask(most=4)
    assert (cut.stop, cut.message.calls[0].arguments) == ("length", '{"path": "aaaaaa')
    assert talk.ask().stop == "refusal"


def test_a_paused_reply_is_sent_back_to_be_continued(provider):
    provider.script(say("So far ", stop="pause_turn"), say("and on."))
    talk = Talk()
    paused = talk.ask()
    assert (paused.stop, talk.ask(HELLO, paused.message).stop) == ("pause", "end")
    assert provider.requests[1]["messages"][-1]["content"][0]["text"] == "So far"


@both
def test_thinking_goes_back_only_to_its_model_after_the_same_conversation(provider, name):
    provider.use(name)
    provider.script(call("look", thinking="Hmm, a file."))
    provider.otherwise = say("Fine.")
    talk = Talk()
    first = talk.ask()
    assert talk.pieces == []
    rest = [saved(first.message), *results(first)]
    talk.ask(HELLO, *rest)
    Talk("another").ask(HELLO, *rest)
    talk.ask(HELLO, *rest, system="New rules.")
    talk.ask(Message("user", "A summary."), *rest)
    sent = ["Hmm, a file." in json.dumps(each) for each in provider.requests[1:]]
    assert sent == [True, False, False, False]
    provider.script(fail(400, "Invalid `signature` in `thinking` block"))
    assert talk.ask(HELLO, *rest).message.text == "Fine."
    assert "Hmm" not in json.dumps(provider.requests[-1])


@both
@pytest.mark.parametrize("then", ["break", "end", "error"])
def test_a_broken_stream_is_tried_again_said_to_be_and_paid_for(provider, name, then):
    provider.use(name)
    provider.script(say("The first half", then=then), say("All of it."))
    talk = Talk()
    reply = talk.ask()
    assert reply.message.text == "All of it."
    assert "".join(talk.pieces) == f"The first half{meter.RESTART}All of it."
    assert talk.warnings == ["carl.llm.retrying"]
    assert talk.charges[0].usage.total >= sum(sum(each.values()) for each in provider.usages)
    assert talk.steps[0].details["estimated"]


@both
def test_always_429_backs_off_and_then_the_command_fails(carl, provider, name):
    provider.use(name)
    provider.otherwise = fail(429, "Slow down", retry_after=0.01)
    done = carl("ask", "Hello", "--json")
    assert (done.code, done.error["code"]) == (1, "carl.llm.rate_limited")
    assert (len(provider.requests), done.err.count("Trying again")) == (5, 4)


def test_waits_double_and_yield_to_the_server(monkeypatch):
    monkeypatch.setattr(retry.random, "uniform", lambda low, high: high)
    backoff = retry.Backoff()
    assert [backoff.delay(n) for n in range(1, 6)] == [1, 2, 4, 8, None]
    assert (backoff.delay(1, 30), backoff.delay(1, 3600)) == (30, None)
    texts = ["7", "-1", "nan", "soon", formatdate(0, usegmt=True)]
    assert [retry.retry_after({"retry-after": it}) for it in texts] == [7, 0, None, None, 0]
    assert retry.retry_after({"retry-after-ms": "250", "retry-after": "1"}) == 0.25


@both
def test_errors_name_their_cause_and_cost_nothing(provider, name, monkeypatch):
    provider.use(name, window=1000)
    talk = Talk()
    for reply, code in [
        (fail(404, f"model: {MODEL}"), "unknown_model"),
        (fail(400, "Your credit balance is too low"), "no_credit"),
        (fail(429, "Later", retry_after=3600), "rate_limited"),
        (fail(400, f"Something about {KEY}"), "rejected"),
        (replace(fail(307), headers={"location": f"{provider.url}/elsewhere"}), "unreadable"),
    ]:
        provider.script(reply)
        error = talk.error(most=10)
        assert error.code == f"carl.llm.{code}"
        assert KEY not in error.message
    assert talk.error(Message("user", "word " * 2000)).code == CONTEXT_OVERFLOW
    assert [each.dollars for each in talk.charges] == [0] * len(provider.requests) == [0] * 6
    monkeypatch.setenv(KEY_NAMES[name], "a-wrong-key")
    error = Talk().error()
    assert (error.code, error.exit_code) == ("carl.llm.bad_key", 2)
    assert KEY_NAMES[name] in error.hint


def test_a_server_that_is_down_is_said_to_be_at_once(carl, monkeypatch):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        monkeypatch.setenv("CARL_BASE_URL", f"http://127.0.0.1:{ours.getsockname()[1]}")
        done = carl("ask", "Hello", "--provider", "ollama", "--json")
    assert (done.code, done.error["code"]) == (1, "carl.llm.unreachable")
    assert "ollama serve" in done.error["hint"]
    assert "Trying again" not in done.err


@both
@pytest.mark.parametrize("reply", [hang(), hang("Some words"), fail(429, retry_after=50)])
def test_an_interrupt_ends_any_wait_hangs_up_and_is_charged(provider, name, reply):
    provider.use(name)
    provider.script(reply)
    talk = Talk()

    def stop(*ignored):
        talk.context.stop_requested = True

    talk.context.emit = stop
    if reply.silent:
        threading.Thread(target=lambda: provider.hanging.wait(30) and stop()).start()
    assert isinstance(talk.error(listen=stop), Interrupted)
    assert (talk.charges[0].dollars > 0) == (reply.status == 200)
    assert talk.steps[0].error["code"] == "carl.interrupted"
    for thread in threading.enumerate():
        if thread.name == "carl-llm":
            thread.join(30)
            assert not thread.is_alive()


@both
@pytest.mark.parametrize("cap", ["0.001", "0.01", "0.03"])
def test_the_cap_is_never_passed(provider, name, cap):
    provider.use(name)
    provider.script(say("word " * 50, then="break"))
    provider.otherwise = say("word " * 400)
    talk, messages = Talk(cap=Decimal(cap)), [HELLO]
    with pytest.raises(Refused) as refusal:
        for _ in range(20):
            messages += [talk.ask(*messages).message, HELLO]
    assert refusal.value.code == "carl.budget.cap_exceeded"
    price = prices.stated(Decimal(3), Decimal(15), name)
    billed = sum(price.of(Usage(**each)) for each in provider.usages)
    assert billed <= sum(each.dollars for each in talk.charges) <= Decimal(cap)
    assert bool(provider.requests) == (cap != "0.001")


def test_a_reply_is_shortened_to_fit_and_a_counted_conversation_is_not_guessed_at(provider):
    provider.otherwise = say("word " * 900)
    long = Message("user", "word " * 20000)
    first = Talk().ask(long, most=10)
    talk = Talk(cap=Decimal("1.1"), spent=Decimal(1))
    assert talk.error(long).code == "carl.budget.cap_exceeded"
    assert talk.ask(long, saved(first.message), HELLO).stop == "length"
    assert talk.warnings == ["carl.budget.shortened"]
    assert 64 <= provider.requests[-1]["max_tokens"] < 1000


def test_an_unknown_price_is_shown_as_unknown_and_refuses_a_cap(carl, provider, monkeypatch):
    unset(monkeypatch, "input_price", "output_price")
    provider.otherwise = say("Hi.")
    done = carl("ask", "Hello", "--max-budget-usd", "5", "--json")
    assert (done.code, done.error["code"], provider.requests) == (
        3,
        "carl.budget.price_unknown",
        [],
    )
    assert "input_price" in done.error["hint"]
    assert carl("ask", "Hello", "--json").json["cost"]["cost_usd"] is None


def test_default_models_are_the_sdks_own_and_have_prices():
    from anthropic.types import Model
    from openai.types import ChatModel

    known = {*Model.__args__[0].__args__, *ChatModel.__args__}
    assert {choosing.PRESETS[it].model for it in ("anthropic", "openai")} <= prices.LISTED.keys()
    assert prices.LISTED.keys() <= known
    price = prices.listed("claude-haiku-5-5-20261001").price
    assert (price.of(Usage(100_000)), price.of(Usage(1, 0, 100_000))) == (
        Decimal("0.01"),
        Decimal("0.0050005"),
    )
    assert prices.listed("claude-haiku-5-55") is None


def test_a_server_without_ids_usage_or_some_parameters_still_works(provider):
    provider.use("openai")
    provider.script(
        fail(400, "Unknown parameter: stream_options"),
        fail(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
        calls(("look", {}), ("look", {}), ids=False),
        fail(400, "Still on about stream_options"),
    )
    talk = Talk()
    reply = talk.ask()
    assert len({each.id for each in reply.message.calls} - {""}) == 2
    assert reply.usage.total >= sum(provider.usages[0].values())
    assert provider.requests[-1]["max_completion_tokens"] == 1000
    assert talk.error(HELLO, reply.message, *results(reply)).code == "carl.llm.rejected"


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_whole_calls_under_one_index_stay_apart_and_reasoning_is_joined(index):
    reading = Reading(Call())
    for n, detail in enumerate([{"text": "a"}, {"text": "b", "signature": "s"}]):
        part = index | {"function": {"name": "look", "arguments": {"n": n}}}
        details = [{"type": "reasoning.text", "index": 0} | detail]
        reading.take({"choices": [{"delta": {"tool_calls": [part], "reasoning_details": details}}]})
    message = reading.reply().message
    assert [each.arguments for each in message.calls] == ['{"n": 0}', '{"n": 1}']
    (joined,) = message.native["reasoning"]["reasoning_details"]
    assert (joined["text"], joined["signature"]) == ("ab", "s")


def test_openrouter_gives_the_window_the_price_and_the_cost(provider, monkeypatch):
    provider.use("openrouter")
    unset(monkeypatch)
    preset = choosing.PRESETS["openrouter"]._replace(base_url=f"{provider.url}/v1")
    monkeypatch.setitem(choosing.PRESETS, "openrouter", preset)
    monkeypatch.setattr(discovery, "_catalogues", {})
    entry = {"id": preset.model, "context_length": 64000}
    entry |= {"top_provider": {"max_completion_tokens": 500}}
    entry |= {"pricing": {"prompt": "0.000002", "completion": "0.00001"}}
    auto = {"id": "auto", "pricing": {"prompt": "-1", "completion": "-1"}}
    provider.pages["/v1/models"] = {"data": [entry, auto]}
    provider.script(say("Hi.", cost=0.000123))
    talk = Talk(cap=Decimal(1))
    talk.ask()
    (sent,) = provider.requests
    assert (talk.model.window, talk.charges[0].dollars) == (64000, Decimal("0.000123"))
    assert (sent["max_tokens"], sent["provider"]["max_price"]["completion"]) == (500, 10)
    assert "cache_control" in sent["messages"][0]["content"][0]
    assert Talk("auto", cap=Decimal(1)).error().code == "carl.budget.price_unknown"


SERVERS = {
    "vllm": {"/v1/models": {"data": [{"id": "m", "max_model_len": 9000}]}},
    "llamacpp": {
        "/v1/models": {"data": [{"id": "m"}]},
        "/props": {"default_generation_settings": {"n_ctx": 9000}},
        "/apply-template": {"prompt": "User: Hi"},
    },
    "ollama": {
        "/v1/models": {"data": [{"id": "m"}]},
        "/api/show": {"capabilities": ["completion"]},
        "/api/ps": {"models": [{"name": "m", "context_length": 9000}]},
    },
}


@pytest.mark.parametrize("name", SERVERS)
def test_ones_own_server_is_free_and_tells_its_model_window_and_lack_of_tools(
    provider, name, monkeypatch
):
    provider.use(name)
    unset(monkeypatch, "chat_model", "input_price", "output_price")
    provider.pages, provider.otherwise = SERVERS[name], say("Only talk.")
    if name == "vllm":
        provider.script(fail(400, '"auto" tool choice requires --enable-auto-tool-choice'))
    talk, earlier = Talk(cap=Decimal(0)), Message("assistant", calls=(ToolCall("a", "look", ""),))
    talk.ask()
    talk.ask(HELLO, earlier, Message("tool", "fine", call_id="a"))
    assert (talk.model.name, talk.model.window, talk.charges[0].dollars) == ("m", 9000, 0)
    assert talk.warnings == ["carl.llm.no_tools"]
    assert "tools" not in provider.requests[-1]
    assert "tool_calls" not in json.dumps(provider.requests[-1])


@pytest.mark.parametrize("drops", [True, False])
def test_an_unknown_server_that_drops_tools_is_found_out_by_its_count(carl, provider, drops):
    provider.use("openai")
    provider.drops_tools, provider.otherwise = drops, say("Only talk.")
    assert ("can't call tools" in carl("ask", "Hello").err) == drops


def test_a_choice_of_models_is_left_to_the_user(carl, provider, monkeypatch):
    provider.use("ollama")
    unset(monkeypatch)
    provider.pages["/v1/models"] = {"data": [{"id": "qwen3:8b"}, {"id": "granite4:latest"}]}
    assert "qwen3:8b, granite4" in carl("ask", "Hello", "--json").error["hint"]
    assert "mean qwen3:8b?" in carl("ask", "Hello", "--model", "qwen3:8", "--json").error["hint"]


def test_a_key_goes_only_to_its_own_provider(provider, monkeypatch):
    provider.use("llamacpp")
    monkeypatch.delenv("LLAMA_API_KEY")
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OPENAI_ORG_ID"):
        monkeypatch.setenv(variable, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"x-gateway: {KEY}\nAuthorization: Bearer {KEY}")
    assert Talk().error().code == "carl.llm.bad_key"
    assert KEY not in json.dumps(provider.headers)


def test_a_stored_key_is_found_and_used(provider, monkeypatch):
    unset(monkeypatch, "provider", "base_url")
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url + "/v1/")
    assert choosing.choose(Context()) is None
    gate.call("secret.set", name="ANTHROPIC_API_KEY", value=KEY)
    provider.script(say("Hi."))
    assert Talk().ask().message.text == "Hi."
    uses = choosing.uses(choosing.require(Context()))
    assert [(it.effect, it.host) for it in uses] == [("network", "127.0.0.1"), ("secret", None)]


def test_settings_for_one_provider_or_model_are_not_used_for_another(scratch, monkeypatch):
    (scratch.parent / "state").mkdir()
    file = scratch.parent / "state/settings.toml"
    own = 'base_url = "http://box:1"\nchat_model = "m"\ninput_price = 1\noutput_price = 2\n'
    file.write_text(f'provider = "vllm"\n{own}')
    usual, other = choosing.require(Context()), choosing.require(Context(), "anthropic")
    assert (usual.base_url, usual.model, usual.input_price) == ("http://box:1/v1", "m", 1)
    assert (other.is_hosted, other.model, other.input_price) == (True, "claude-sonnet-5-5", None)
    assert choosing.require(Context(), None, "dearer").input_price is None
    file.write_text(own)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    for wanted, said in [(None, "not which provider"), ("olama", "no provider 'olama'")]:
        with pytest.raises(CarlError, match=said):
            choosing.require(Context(), wanted)


@pytest.mark.parametrize(
    ("host", "proxied"), [("127.0.0.2", False), ("[::1]", False), ("127.example.org", True)]
)
def test_only_this_machine_is_reached_without_the_users_proxy(host, proxied):
    link = Link(choosing.Choice("vllm", MODEL, f"http://{host}/v1", None), None)
    assert link.http.trust_env == proxied
