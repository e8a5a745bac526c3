"""`carl mcp serve --http`."""

import asyncio
import ssl

import httpx2
import pytest

from carl.runtime import gate
from tests.mcp_serving import (
    STATELESS,
    error,
    http_server,
    live_identities,
    over_http,
    token_for,
    value,
)
from tests.mcp_serving import configure as configure
from tests.test_camp import self_signed
from tests.waiting import until

pytestmark = pytest.mark.slow
HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


@pytest.fixture(autouse=True)
def trusted(scratch):
    (scratch / ".carl").mkdir()
    gate.call("trust.acknowledge")


def post(url, token, method="initialize", params=HELLO, **headers):
    headers = {name.replace("_", "-"): each for name, each in headers.items()}
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    headers |= {"Accept": "application/json, text/event-stream"}
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return httpx2.post(url, json=body, headers=headers, trust_env=False)


def test_only_a_token_for_this_server_gets_in(agent, scratch):
    (elsewhere := scratch.parent / "elsewhere").mkdir()
    with http_server() as url:
        missing = post(url, None)
        assert missing.status_code == 401
        assert missing.headers["www-authenticate"] == 'Bearer realm="carl"'
        assert f"--server {url}" in missing.json()["error"]["hint"]
        others = token_for(url + "2", "a"), token_for(url, "b", project=str(elsewhere))
        for wrong in ("nonsense", agent().token, *others):
            refused = post(url, wrong)
            assert refused.status_code == 401
            assert "invalid_token" in refused.headers["www-authenticate"]
        token = token_for(url)
        assert post(url, token, host="rebound.example").status_code == 421
        assert post(url, token, host=f"LOCALHOST:{httpx2.URL(url).port}").status_code == 200
        assert post(url, token, origin="null").json()["error"]["code"] == "carl.mcp.wrong_origin"
        assert post(url, token, origin="http://rebound.example").status_code == 403
        assert post(url, token, params={"x": "x" * (4 << 20)}).status_code == 413
        session = {"mcp_session_id": post(url, token).headers["mcp-session-id"]}
        assert post(url, token, "ping", {}, **session).status_code == 200
        assert post(url, token_for(url), "ping", {}, **session).status_code == 404
        gate.call("identity.revoke", identity="guest")
        assert post(url, token, "ping", {}, **session).status_code == 401


@pytest.mark.parametrize("mode", ["auto", "legacy", STATELESS])
def test_two_connections_with_one_token_share_nothing(mode, scratch):
    (outside := scratch.parent / "outside.jsonl").write_text('{"prompt": "a", "answer": "b"}\n')

    async def use(url, token):
        named = [{"Carl-Connection": each} if mode == STATELESS else {} for each in "ab"]
        async with (
            over_http(url, token, named[0], mode=mode) as one,
            over_http(url, token, named[1], mode=mode) as two,
        ):
            handle = (await value(one, "handle_open", text="mine"))["handle"]
            assert "mine" in str(await value(one, "handle_read", handle=handle))
            assert "handle" in (await error(two, "handle_read", handle=handle))["code"]
            await error(one, "data_check", file=str(outside))
            assert (await value(two, "approval_list"))["result"] == []
            gate.call("approval.approve", request="last")
            await error(two, "data_check", file=str(outside))
            await value(one, "data_check", file=str(outside))
            seen = [await value(each, "carl.presence.self") for each in (one, two)]
            granted = [(await value(each, "allowance_list"))["result"] for each in (one, two)]
            assert granted[0] == granted[1] != []
            return {each["chain"] for each in seen}

    with http_server("--allow-minutes", 1) as url:
        sessions = asyncio.run(use(url, token_for(url)))
        if mode != STATELESS:
            until(lambda: len(live_identities()) == 1)
    assert len(sessions) == 2
    assert len(live_identities()) == 1
    assert {each["session"] for each in gate.call("trace.trajectories", source="mcp")} == sessions


def test_a_stateless_client_must_name_its_connection():
    async def use(url):
        async with over_http(url, token_for(url), mode=STATELESS) as client:
            return await error(client, "run_list")

    with http_server() as url:
        assert asyncio.run(use(url))["code"] == "carl.mcp.unnamed"


def test_a_connection_has_no_more_than_its_token(scratch):
    policy = gate.call("ledger.policy.show")["text"]
    rule = 'forbid (principal == Agent::"guest", action == Action::"write", resource);'
    (scratch / "policy.cedar").write_text(f'{policy}\n@id("no")\n{rule}')
    gate.call("ledger.policy.set", file="policy.cedar")

    async def use(url):
        async with over_http(url, token_for(url, can=["file.write", "run.list"])) as client:
            assert {it.name for it in (await client.list_tools()).tools} == {
                "file_write",
                "run_list",
            }
            assert (await error(client, "train"))["code"] == "carl.gate.capability"
            refused = await error(client, "file_write", path="a.txt", text="a")
            assert refused["code"] == "carl.policy.denied"

    with http_server() as url:
        asyncio.run(use(url))


def test_a_model_is_trained_and_connecting_again_buys_no_minutes(configure):
    configure({"method": "sft", "steps": 4, "batch_size": 2})
    heard = []

    async def hear(progress, total, message):
        heard.append(progress)

    async def use(url, token):
        async with over_http(url, token, {"Carl-Connection": "a"}, mode=STATELESS) as client:
            run = await client.call_tool("train", {}, progress_callback=hear)
            assert run.structured_content["status"] == "completed"
            (first,) = (await value(client, "allowance_list"))["result"]
        async with over_http(url, token) as client:
            (second,) = (await value(client, "allowance_list"))["result"]
        assert second["minutes_left"] <= first["minutes_left"] < 5

    with http_server("--allow-minutes", 5) as url:
        asyncio.run(use(url, token_for(url)))
    assert 4 in heard


def test_it_stops_while_a_client_is_connected():
    with httpx2.Client(trust_env=False) as http, http_server() as url:
        token = token_for(url)
        session = post(url, token).headers["mcp-session-id"]
        headers = {"Authorization": f"Bearer {token}", "Mcp-Session-Id": session}
        listening = http.build_request(
            "GET", url, headers=headers | {"Accept": "text/event-stream"}
        )
        stream = http.send(listening, stream=True)
        assert stream.status_code == 200
    stream.close()


def test_over_tls(tmp_path):
    certificate = key = self_signed(tmp_path)
    with http_server("--tls-cert", certificate, "--tls-key", key) as url:
        answer = httpx2.post(
            url,
            json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO},
            headers={"Authorization": f"Bearer {token_for(url)}"},
            verify=ssl.create_default_context(cafile=certificate),
            trust_env=False,
        )
    assert (url[:6], answer.status_code) == ("https:", 200)
