"""A deployed task prompt reaches a running server, and `carl infer`."""

from itertools import count

import openai
import pytest

from carl.evolution.deploying import flow
from carl.runtime import gate
from carl_core.errors import Refused
from tests.deploying import CONFIG, approve, blocks, configure, prompt, waiting
from tests.evolving import HELPFUL, WEAK, proposing
from tests.evolving import promptable_model as promptable_model
from tests.evolving import task as task
from tests.serving import save_adapter, shelve
from tests.serving import serve as serve
from tests.waiting import until

pytestmark = pytest.mark.slow
NEW = "sort this big cat and this small dog"


def length(server, model, system=None):
    """Of the prompt, which tells what the model was given."""
    messages = [{"role": "system", "content": system}] * bool(system)
    messages.append({"role": "user", "content": "sort this"})
    return server.chat(model, messages=messages).usage.prompt_tokens


def test_a_running_server_follows_a_deployment_and_its_rollback(serve, tiny_model):
    server = serve(str(tiny_model()))
    plain, old, new, own = (length(server, "base", it) for it in (None, "Old.", NEW, "a b c"))
    assert len({plain, old, new}) == 3 and own != new
    deployed = approve(waiting(NEW, base=tiny_model()))
    assert (length(server, "router.prompt"), length(server, "base")) == (new, plain)
    assert length(server, "router.prompt", "a b c") == own
    reply = server.chat("router.prompt")
    assert (reply.model, reply.prompt) == ("router.prompt", deployed["artifact"])
    assert "router.prompt" in [each.id for each in server.client.models.list()]
    gate.call("evolve.rollback")
    assert length(server, "router.prompt") == length(server, deployed["artifact"]) == old


def test_an_adapter_gets_the_prompt_that_was_evolved_with_it(serve, tiny_model, tmp_path, carl):
    base = str(tiny_model())
    ours, other = (save_adapter(tmp_path / f"adapter{seed}", base, seed) for seed in (0, 1))
    shelve("other", other, base)
    server = serve(base)
    plain, new = length(server, "other"), length(server, "other", NEW)
    waiting(NEW, base=base, adapter=ours)
    assert "carl genome import" in carl("evolve", "approve", "last").err
    with pytest.raises(openai.NotFoundError, match="not in the library"):
        server.chat("router.prompt")
    kept = shelve("ours", ours, base)
    assert [length(server, it) for it in ("ours", "router.prompt", "other")] == [new, new, plain]
    assert server.chat("router.prompt").artifact == kept.id

    def infer(model, *more):
        return carl("infer", model, "sort this", "--max-new-tokens", 4, "--json", *more)

    deployed, told = infer(ours), infer(ours, "--system-prompt", NEW)
    assert deployed.json["tokens"] == told.json["tokens"] and "deployed" in deployed.err
    assert deployed.json["tokens"] != infer(ours, "--system-prompt", "").json["tokens"]
    assert ["evolution" in it.json for it in (deployed, told, infer(other), infer(base))] == [
        *(True, False, False, False)
    ]
    gate.call("evolve.rollback")
    assert length(server, "ours") == plain and "evolution" not in infer(ours).json


def test_an_edit_of_the_config_is_not_served_and_that_is_said(serve, tiny_model, carl):
    def infer():
        return " ".join(carl("infer", tiny_model(), "sort this", "--max-new-tokens", 1).err.split())

    deployed = approve(waiting(NEW, base=tiny_model()))
    server = serve(str(tiny_model()))
    new = length(server, "router.prompt")
    assert "edited" not in infer() and not server.warnings
    configure(CONFIG.replace("Old.", "Mine."))
    until(lambda: server.warnings)
    assert length(server, "router.prompt") == new and "carl evolve rollback" in infer()
    assert flow.standing(deployed["evolution"])["edited"] and not deployed["edited"]
    assert server.warnings == ["carl.evolve.edited"]
    configure("preprocessing: [")
    assert "deployed" in infer() and "edited" not in infer()


def test_a_prompt_for_another_model_is_refused(serve, tiny_model):
    approve(waiting())
    server = serve(str(tiny_model()))
    with pytest.raises(openai.BadRequestError, match="is for org/model"):
        server.chat("router.prompt")
    assert [each.id for each in server.client.models.list()] == ["base", "auto"]


def test_feedback_withdraws_a_served_canary(serve, tiny_model):
    gate.call("consent.set", flag="traffic", value="on")
    server, evolution = serve(str(tiny_model())), waiting(NEW, base=tiny_model())
    canary, new = approve(evolution, canary=0.5)["artifact"], length(server, "base", NEW)
    for at in count():
        reply = server.chat("router.prompt", "sort this", max_tokens=1)
        assert (reply.prompt == canary) == (reply.usage.prompt_tokens == new) and at < 200
        rating = {"id": reply.id, "score": float(reply.prompt != canary)}
        assert server.http.post("/v1/feedback", json=rating).status_code == 200
        if flow.standing(evolution.id)["status"] == "withdrawn":
            break
    assert "carl.evolve.withdrawn" in server.warnings and prompt() == "Old."
    assert all(length(server, "router.prompt") != new for _ in range(10))
    assert len(blocks("evolve.withdraw")) == 1


def test_an_agents_real_search_is_approved_by_another_and_served(
    serve, task, provider, promptable_model, agent, carl
):
    gate.call("ledger.policy.set", level="supervised")
    provider.script(*proposing(HELPFUL))
    proposer, server = agent("proposer", approve=True), serve(str(promptable_model))
    id = proposer.call("evolve.run")["run_id"]
    with pytest.raises(Refused, match="never approves"):
        proposer.call("evolve.approve", evolution=id)
    agent("checker").call("evolve.approve", evolution=id)
    asked, answer = task.test[0]["prompt"], task.test[0]["answer"]
    assert server.says("sorter.prompt", asked).strip() == answer
    assert carl("infer", promptable_model, asked, "--json").json["completion"].strip() == answer
    assert "by agent:checker" in carl("evolve", "show").out
    carl("evolve", "rollback")
    assert server.says("sorter.prompt", asked).strip() != answer and prompt() == WEAK


def test_under_auto_a_real_search_ends_as_a_canary(task, provider, agent):
    gate.call("ledger.policy.set", level="auto")
    provider.script(*proposing(HELPFUL))
    deployed = agent(approve=True).call("evolve.run", canary=0.3)["deployment"]
    assert (deployed["status"], deployed["approved_by"]) == ("canary", "policy:auto")
    assert prompt() == WEAK
