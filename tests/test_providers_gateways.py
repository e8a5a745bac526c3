"""Gateways, proxies and other servers that keep only loosely to a protocol."""

from decimal import Decimal

import pytest

from carl.agent import sessions
from carl.llm import choosing, prices
from carl.llm.types import Message, Tool, Usage
from carl.runtime import gate
from carl_core.errors import Refused
from tests.provider_server import KEY, call, calls, say
from tests.test_providers import HELLO, Talk, both, no_waiting, results, unset

__all__ = ["no_waiting"]
LONG = Message("user", "Some words to count. " * 400)
MANY = [Tool(f"t{n}", "Looks at a file. " * 40, {"type": "object"}) for n in range(12)]
WRONG_COUNTS = [
    {"output_tokens": 500},
    {"input_tokens": 0, "output_tokens": 0},
    {"input_tokens": 10, "output_tokens": 5},
]


@pytest.fixture
def gateway(provider, monkeypatch):
    """Only the two variables that the provider's own SDK would read."""

    def use(name):
        provider.use(name)
        unset(monkeypatch)
        unset(monkeypatch, "provider", "base_url")
        monkeypatch.setenv(f"{name.upper()}_BASE_URL", f"{provider.url}/v1")
        provider.otherwise = say("Hi.")
        return choosing.PRESETS[name].model

    return use


@both
def test_a_gateway_needs_only_its_address_and_key(carl, provider, gateway, name):
    usual = gateway(name)
    provider.pages["/v1/models"] = (404, b"")
    done = carl("ask", "Hello", "--max-budget-usd", "1", "--json").json
    assert (done["answer"], done["provider"], done["model"]) == ("Hi.", name, usual)
    cost = prices.listed(usual).price.of(Usage(**provider.usages[0]))
    assert Decimal(done["cost"]["cost_usd"]) == cost > 0


@both
def test_the_usual_model_is_taken_unless_a_whole_list_lacks_it(provider, gateway, name):
    usual = gateway(name)
    for page in [
        *((status, b"No") for status in (200, 401, 403, 405, 500, 503)),
        None,
        (200, b"[" * 100_000),
        {"data": "none"},
        {"data": [None, 3, {"id": 7}, {"id": ""}, {"id": "*"}]},
        {"data": [{"id": "first"}], "has_more": True},
        {"data": [{"id": "own", "owned_by": "vllm"}, {"id": usual, "context_length": True}]},
    ]:
        provider.pages["/v1/models"] = page
        talk = Talk(cap=Decimal(1))
        talk.ask()
        assert (talk.model.name, talk.model.window) == (usual, prices.listed(usual).window)
        assert talk.charges[0].dollars > 0 and talk.warnings == []
    for page, model in [
        (["other", f"{name}/{usual}"], f"{name}/{usual}"),
        ({"models": [{"name": "gpt-4o"}]}, "gpt-4o"),
        ({"data": [{"id": "anthropic/claude-haiku-4.5"}] * 2}, "anthropic/claude-haiku-4.5"),
    ]:
        provider.pages["/v1/models"] = page
        talk = Talk(cap=Decimal(1))
        talk.ask()
        assert talk.model.name == model and talk.charges[0].dollars > 0
    assert (provider.headers[0].get("x-api-key") == KEY) == (name == "anthropic")


def test_an_address_with_no_key_is_an_openai_server(carl, provider, gateway, monkeypatch):
    gateway("openai")
    monkeypatch.delenv("OPENAI_API_KEY")
    provider.needs_key = False
    done = carl("ask", "Hello", "--json").json
    assert (done["answer"], done["provider"], done["model"]) == ("Hi.", "openai", "test-model")


@pytest.mark.parametrize("name", ["ollama", "openrouter"])
def test_odd_facts_about_a_model_are_passed_over(provider, name, monkeypatch):
    provider.use(name)
    unset(monkeypatch, "chat_model", "input_price", "output_price")
    entry = {"id": "m", "supported_parameters": 5, "pricing": {"prompt": "Infinity"}}
    provider.pages = {"/v1/models": {"data": [entry]}, "/api/show": {"capabilities": 5}}
    provider.script(say("Hi."))
    talk = Talk("m")
    assert talk.ask().message.text == "Hi." and "tools" in provider.requests[0]
    assert talk.charges[0].dollars == (0 if name == "ollama" else None)


@both
@pytest.mark.parametrize("counts", WRONG_COUNTS)
def test_counts_that_cannot_be_true_do_not_defeat_the_cap(provider, name, counts):
    provider.use(name)
    provider.otherwise = say("word " * 400, counts=counts, cost=0)
    talk, messages = Talk(cap=Decimal("0.1")), [LONG]
    with pytest.raises(Refused):
        for _ in range(20):
            reply = talk.ask(*messages)
            assert 1 <= reply.usage.total / sum(provider.usages[-1].values()) < 2
            messages += [reply.message, HELLO]
    price = prices.stated(Decimal(3), Decimal(15), name)
    billed = sum(price.of(Usage(**each)) for each in provider.usages)
    assert 0 < billed <= sum(each.dollars for each in talk.charges) <= Decimal("0.1")
    assert all(each.estimated for each in talk.charges)


@both
@pytest.mark.slow
def test_counts_that_cannot_be_true_do_not_defeat_compaction(provider, name):
    provider.use(name, window=12_000)
    provider.otherwise = say("word " * 600, counts=WRONG_COUNTS[2])
    gate.call("ask", prompt="Hello")
    for _ in range(14):
        done = gate.call("ask", prompt="Go on", session="last")
    assert "summary" in done["session_cost"]["by_kind"]
    assert len(provider.requests) == len(provider.usages), "none was too long for the window"


@both
@pytest.mark.parametrize("how", [{"whole": True}, {"finish": False}])
def test_plain_json_and_a_stream_with_no_reason_are_finished_replies(provider, name, how):
    provider.use(name)
    wanted = [("look", {"a": "b"}), ("look", {"a": "c"})]
    provider.script(calls(*wanted, text="Let me look.", **how), say("Done.", **how))
    talk = Talk()
    first = talk.ask()
    assert [each.arguments for each in first.message.calls] == ['{"a": "b"}', '{"a": "c"}']
    second = talk.ask(HELLO, first.message, *results(first))
    assert (first.stop, second.stop, "".join(talk.pieces)) == ("tools", "end", "Let me look.Done.")
    assert (talk.warnings, len(provider.requests)) == ([], 2)
    if "whole" in how:
        assert [each.usage for each in talk.charges] == [Usage(**it) for it in provider.usages]


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        (b': hi\n\ndata: {"choices": [{"delta": {"content": "Hi."}}]}\n\ndata: [DONE]', "Hi."),
        (b'\n \n{"choices": [{"message": {"content": "Hi."}}], "usage": "none"}', "Hi."),
        (b'{"error": {"message": "Who?", "code": 401}}', "carl.llm.bad_key"),
        (b'{"status": "ok"}', "carl.llm.unreadable"),
        (b"<html>Sign in</html>", "carl.llm.unreadable"),
    ],
)
def test_a_body_is_read_by_what_it_holds(provider, body, outcome):
    provider.use("openai")
    provider.script(say("", raw=body))
    talk = Talk()
    assert (talk.ask().message.text if outcome == "Hi." else talk.error().code) == outcome


@both
def test_a_model_that_has_called_a_tool_is_not_said_to_be_unable(provider, name):
    provider.use(name)
    counts = {"input_tokens": 200, "output_tokens": 5}
    provider.script(call("t0", counts=counts))
    provider.otherwise = say("Done.", counts=counts)
    talk, next_turn = Talk(), Talk()
    first = talk.ask(tools=MANY)
    talk.ask(tools=MANY)
    next_turn.ask(HELLO, first.message, *results(first), tools=MANY)
    assert talk.warnings == next_turn.warnings == []
    assert all(each.usage.total > 2000 for each in talk.charges + next_turn.charges)


@both
def test_a_finished_reply_with_no_count_is_estimated_from_its_length(provider, name):
    provider.use(name)
    provider.script(say("word " * 60, usage=False))
    talk = Talk(cap=Decimal(1))
    talk.ask(LONG, most=4000)
    (charge,), true = talk.charges, provider.usages[0]
    assert charge.estimated and charge.usage.output_tokens == 100
    assert 1 <= charge.usage.total / sum(true.values()) < 1.5


def test_a_call_for_lessons_is_reserved_before_it_is_sent(provider):
    def looking(body):
        seen.append(sessions.load(id).reserved)
        return call("propose_lessons", {"lessons": []})

    provider.script(say("Hi."), looking)
    seen, id = [], gate.call("ask", prompt="Hello")["session"]
    gate.call("commit", from_session=True)
    assert seen[0]["kind"] == "lessons" and Decimal(seen[0]["dollars"]) > 0
    assert sessions.load(id).reserved is None


def test_a_refusal_names_what_set_the_cap(carl, provider, monkeypatch):
    def hint(*flags):
        return carl("ask", "Hello", *flags, "--json").error["hint"]

    carl("config", "set", "max_budget_usd", "0.0001")
    assert "carl config set max_budget_usd" in hint() and "settings.toml" in hint()
    assert "max_budget_usd" not in hint("--max-budget-usd", "0.0002")
    monkeypatch.setenv("CARL_MAX_BUDGET_USD", "0.0003")
    assert "CARL_MAX_BUDGET_USD" in hint() and "config set" not in hint()
