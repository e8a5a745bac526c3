"""`carl serve`, as the `openai` client meets it."""

import json
import os
import re
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from itertools import pairwise

import httpx2
import openai
import pytest
import torch
import transformers

from benchmarks import switching
from carl.engine.sampler import Sampler
from carl.engine.serving import drawing, turns, variants
from carl.engine.types import Sampling
from carl.genome import places, store
from carl.genome.library import Library
from carl.genome.serving import answering, seating
from carl.genome.serving.answering import _sure_part
from carl.genome.serving.foreseeing import Forecast
from carl.genome.serving.paging import Pager
from carl.runtime import gate
from carl.runtime.operation import Context
from tests import tiny
from tests.conftest import COMMAND
from tests.governing import set_sizes, set_step
from tests.library import put
from tests.recalling import save_encoder
from tests.serving import save_adapter, shelve
from tests.serving import serve as serve
from tests.test_camp import self_signed
from tests.waiting import until

ASKED = "sort this big cat"
KEY = "a-key-for-this-test-only"
ENDLESS = 100_000
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Greedily it never says a special token, so it stops only where it is told to."""
    folder = tiny.save_model(tmp_path_factory.mktemp("base"), max_position_embeddings=2 * ENDLESS)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[: len(tiny.SPECIAL)] = 0
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def made(base, tmp_path_factory):
    return cache(lambda name: save_adapter(tmp_path_factory.mktemp(name), base, ord(name[0])))


@pytest.fixture
def stock(base, made):
    return lambda *names, **told: [shelve(each, made(each), base, **told) for each in names]


def infer(model, prompt=ASKED, **more):
    given = {"model": str(model), "prompt": prompt, "max_new_tokens": 8} | more
    return gate.call("infer", **given)["completion"]


def joined(chunks, index=0):
    choices = [it for chunk in chunks for it in chunk.choices if it.index == index]
    return "".join(it.delta.content if hasattr(it, "delta") else it.text for it in choices)


def refusal(call, *given, **more):
    with pytest.raises(openai.APIStatusError) as raised:
        call(*given, **more)
    assert raised.value.body.keys() == {"message", "type", "param", "code"}
    return raised.value


def room_for(count, made):
    return count * (made("ann") / variants.WEIGHTS).stat().st_size


def test_each_answers_as_infer_does_and_says_who_it_is(serve, base, made, stock, tmp_path):
    (ann,) = stock("ann")
    template = tiny.CHAT_TEMPLATE.replace("{{ m.content }}", "old : {{ m.content }}")
    own = save_adapter(tmp_path / "own", base, 1, template, r=2, target_modules=["v_proj"])
    shelve("own", own, base, details={"system_prompt": "think small"})
    put("elsewhere")
    server = serve(base)
    assert [each.id for each in server.client.models.list()] == ["base", "auto", "own", "ann"]
    assert server.client.models.retrieve("ann").artifact == ann.id
    wanted = {
        "ann": infer(made("ann")),
        "own": infer(own, system_prompt="think small"),
        "base": infer(base),
    }
    assert len(set(wanted.values())) == 3
    assert {name: server.says(name) for name in wanted} == wanted
    reply = server.chat(ann.id[:12])
    assert (reply.model, reply.artifact) == ("ann", ann.id)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 8)
    assert reply.choices[0].finish_reason == "length"

    *chunks, last = server.chat("ann", stream=True, stream_options={"include_usage": True})
    assert (joined(chunks), len(chunks), last.usage) == (wanted["ann"], 8, reply.usage)
    assert [each.choices[0].finish_reason for each in chunks] == [None] * 7 + ["length"]
    assert places.of([ann.id]) == {ann.id: "accelerator"}

    assert refusal(server.chat, "elsewhere").code == "carl.adapter.mismatch"
    missing = refusal(server.chat, "anna")
    assert (missing.status_code, missing.code, missing.param) == (404, "model_not_found", "model")
    unheard = refusal(server.chat, "ann", frequency_penalty=1)
    assert (unheard.status_code, unheard.param) == (400, "frequency_penalty")
    for header in ({"Origin": "http://localhost"}, {"Host": "example.com"}):
        assert refusal(server.chat, "ann", extra_headers=header).code == "carl.serve.not_local"
    server.stop()
    assert server.result["requests"]["answered"] == 5
    assert places.of([ann.id]) == {ann.id: "disk"}


def test_answers_that_overlap_keep_their_adapters(serve, base, made, stock, monkeypatch):
    stock("ann", "bob")
    set_sizes(concurrency=4)
    monkeypatch.setattr(turns, "SLICE_SECONDS", 0)
    server, names = serve(base), ["ann", "bob", "base", "ann"]
    alone = [server.says(name, max_tokens=30) for name in names]
    assert len(set(alone)) == 3

    order, spell = [], answering.Answer._spell

    def noting(answer, *given):
        until(lambda: order or server_is_full())
        order.append(answer.id)
        return spell(answer, *given)

    def server_is_full():
        return server.stats()["requests"]["running"] == len(names)

    monkeypatch.setattr(answering.Answer, "_spell", noting)
    with ThreadPoolExecutor(len(names)) as threads:
        assert list(threads.map(lambda name: server.says(name, max_tokens=30), names)) == alone
    assert sum(one != other for one, other in pairwise(order)) > 60


def test_paging_follows_the_governor_and_spares_pins(serve, base, made, stock):
    stock("ann", "bob", "cy")
    set_step(1)
    set_sizes(accelerator_cache_bytes=room_for(1, made), ram_cache_bytes=room_for(1, made))
    server = serve(base)
    said = [server.says(name) for name in ("ann", "bob", "cy")]
    assert (server.held("accelerator"), server.held("ram")) == (["cy"], ["bob"])
    assert server.says("bob") == said[1]
    assert server.moves("fault")[-1] == ("bob", "ram", "accelerator")
    assert ("ann", "ram", "disk") in server.moves("eviction")

    gate.call("genome.pin", artifact="bob")
    set_sizes(accelerator_cache_bytes=1, ram_cache_bytes=1, disk_cache_bytes=1)
    until(lambda: ("cy", "disk", "archive") in server.moves("eviction"))
    assert server.says("ann") == said[0]
    assert server.moves("fault")[-1] == ("ann", "archive", "accelerator")
    assert (server.held("accelerator"), server.held("ram")) == (["bob"], [])
    assert server.warnings == ["carl.serve.pins"]


def test_top_p_keeps_the_likeliest_tokens_that_reach_it():
    logits = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()

    def drawn(top_p):
        sampler = Sampler([(1,)] * 600, Sampling(1, 1.0, top_p=top_p), (), 9)
        sampler.extend(logits, dict.fromkeys(range(600), 0))
        return Counter(each.tokens[0] for each in sampler.completions)

    assert [set(drawn(it)) for it in (0, 0.4, 0.7, 0.8, 1)] == [
        *({1}, {1}, {1, 3}, {1, 2, 3}, {0, 1, 2, 3})
    ]
    assert drawn(0.7)[1] == pytest.approx(400, abs=40)


def test_a_stream_holds_back_what_may_begin_a_stop_string():
    assert _sure_part("a b\n", ["\n\n"]) == "a b"
    assert _sure_part("a ab", ["abc", "b!"]) == "a "
    assert _sure_part("caf\N{REPLACEMENT CHARACTER}", []) == "caf"


def test_the_forecast_takes_up_a_new_habit():
    forecast = Forecast()
    assert [forecast.after(each) for each in "aabab"] == [None, None, None, "b", "a"]
    for each in "ab" * 50 + "ac" * 4:
        forecast.after(each)
    assert forecast.after("a") == "c"


def test_what_cant_be_served_is_refused_before_a_model_loads(carl, base, made, monkeypatch):
    def code(*words):
        return carl("serve", "--json", "--model", *words).error["code"]

    monkeypatch.delenv("CARL_SERVE_KEY", raising=False)
    assert code(base, "--host", "0.0.0.0") == "carl.serve.needs_key"
    assert code(made("ann")) == code(base, "--port", "70000") == "carl.usage.invalid"
    assert code(base, "--tls-cert", "no.pem", "--tls-key", "no.key") == "carl.serve.bad_tls"
    monkeypatch.setenv("CARL_SERVE_KEY", "short")
    assert code(base) == "carl.serve.weak_key"


@slow
def test_sampling_stops_and_choices(serve, base, made, stock):
    stock("ann")
    server = serve(base)
    warm = {"temperature": 1.5, "seed": 3}
    assert server.says("ann", **warm) == infer(made("ann"), **warm) != server.says("ann")
    assert server.says("ann", temperature=2, top_p=0) == server.says("ann", temperature=1e-40)
    assert len({server.says("ann", temperature=2) for _ in range(4)}) > 1

    texts = [each.message.content for each in server.chat("ann", n=3, **warm).choices]
    with server.client.chat.completions.stream(
        model="ann", messages=[{"role": "user", "content": ASKED}], n=3, max_tokens=8, **warm
    ) as stream:
        chunks = [each.chunk for each in stream if each.type == "chunk"]
        choices = stream.current_completion_snapshot.choices
    assert len(set(texts)) == 3 and [joined(chunks, at) for at in range(3)] == texts
    assert [(it.message.role, it.message.content) for it in choices] == [
        ("assistant", each) for each in texts
    ]

    whole = server.says("ann")
    stop = " ".join(whole.split()[3:5])[1:-1]
    cut = server.chat("ann", stop=stop)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == (
        whole[: whole.index(stop)],
        "stop",
    )
    assert cut.usage.completion_tokens <= 5
    assert joined(server.chat("ann", stop=["never", stop], stream=True)) == whole.split(stop)[0]

    prompts = [ASKED, "Hello"]
    wanted = [infer(made("ann"), each, raw=True) for each in prompts]
    given = {"model": "ann", "prompt": prompts, "max_tokens": 8}
    assert [each.text for each in server.client.completions.create(**given).choices] == wanted
    assert joined(server.client.completions.create(**given, stream=True), 1) == wanted[1]

    parts = [{"type": "text", "text": "sort this "}, {"type": "text", "text": "big cat"}]
    told = [{"role": "developer", "content": "think"}, {"role": "user", "content": parts}]
    assert server.says("ann", messages=told, presence_penalty=0, logprobs=None) == infer(
        made("ann"), system_prompt="think"
    )


@slow
def test_bad_requests_are_refused_in_openais_shape(serve, tiny_model):
    server = serve(tiny_model())
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    strict = {"name": "f", "strict": True}
    for param, given in {
        "n": {"n": 0},
        "temperature": {"temperature": "1"},
        "max_tokens": {"max_tokens": True},
        "stop.0": {"stop": ""},
        "logprobs": {"logprobs": True},
        "tools.0.function.strict": {"tools": [{"type": "function", "function": strict}]},
        "tool_choice": {"tool_choice": "required"},
        "response_format": {"response_format": {"type": "json_object"}},
        "top_k": {"extra_body": {"top_k": 3}},
        "messages.0.content": {"messages": image},
        "messages": {"messages": [{"role": "assistant", "content": "Hello"}]},
    }.items():
        error = refusal(server.chat, "base", **given)
        assert (error.status_code, error.param) == (400, param)
    assert refusal(server.chat, "base", "cat " * 600, stream=True).code == "context_length_exceeded"
    lone = b'{"model": "base", "prompt": "\\ud800"}'
    for body in (b"", b"[]", b"[" * 100_000, b"\xff", lone, b'{"model": "base", "n": NaN}'):
        assert server.http.post("/v1/completions", content=body).status_code == 400
    assert server.http.post("/v1/completions", content=b" " * (4 << 20 | 1)).status_code == 413
    assert [server.http.get(it).status_code for it in ("/", "/v1/completions")] == [404, 405]
    assert server.chat("base", max_tokens=10**30).usage.total_tokens <= 512


@slow
def test_a_key_is_asked_of_everyone(serve, base, monkeypatch, carl, tmp_path):
    monkeypatch.setenv("CARL_SERVE_KEY", KEY)
    pem = str(self_signed(tmp_path))
    server = serve(base, key=KEY, tls_cert=pem, tls_key=pem)
    assert server.url.startswith("https://127.0.0.1:")
    assert server.says("base", extra_headers={"Host": "models.example.com"})
    wrong = server.client.with_options(api_key="another")
    assert (refusal(wrong.models.list).code, server.http.get("/v1/stats").status_code) == (
        "invalid_api_key",
        401,
    )
    again = carl("serve", "--json", "--model", base, "--port", server.url.rpartition(":")[2])
    assert again.error["code"] == "carl.serve.port_taken"


@slow
@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"rank_pattern": {"q_proj": 7}, "alpha_pattern": {"v_proj": 1}}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"init_lora_weights": "pissa"}),
        ("gpt2", {"bias": "all"}),
        ("gemma2", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
        ("lfm2", {}),
        ("bloom", {}),
        ("roberta", {}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_any_adapter_answers_as_infer_does_and_leaves_the_base_alone(
    serve, tiny_model, tmp_path, architecture, lora, monkeypatch
):
    base = tiny_model(architecture)
    folder = save_adapter(tmp_path / "odd", base, **lora)
    if "init_lora_weights" in lora:
        # PiSSA changes the weights under it as it loads, so no fingerprint could match.
        (folder / "base_fingerprint.json").unlink()
    shelve("odd", folder, base)
    server, warm = serve(base), {"temperature": 1.0, "seed": 5}
    prompts = [ASKED, "Hello", "red fox", "one two three"]
    wanted = {
        name: [infer(model, each, **warm) for each in prompts]
        for name, model in (("odd", folder), ("base", base))
    }
    assert wanted["odd"] != wanted["base"]
    for long_prompt in (512, 1):
        monkeypatch.setattr(variants, "LONG_PROMPT", long_prompt)
        found = {name: [server.says(name, it, **warm) for it in prompts] for name in wanted}
        assert found == wanted


@slow
@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_a_trained_run_is_served_with_its_system_prompt(serve, project, tiny_model, carl, quantize):
    project(
        model={"quantize": quantize},
        preprocessing={"system_prompt": "think small"},
        training={"steps": 10, "learning_rate": 1e-2},
        eval={"gate": "none"},
    )
    run = carl("train", "--json").json["run_id"]
    gate.call("genome.add", source=run, name="sorter", description="Sorts words.")
    server = serve(tiny_model(), quantize=quantize)
    for row in tiny.sorting_rows(4):
        assert server.says("sorter", row["prompt"]) == infer(run, row["prompt"])
    if quantize:
        assert "--quantize 4bit" in refusal(serve(tiny_model()).chat, "sorter").message


@slow
def test_adapters_on_experts_and_their_blend(serve, project, tiny_model, carl, scratch):
    base, warm = tiny_model("gpt_oss"), {"temperature": 1.0, "seed": 2}
    models = {"base": base}
    for name, lora in {"wide": {"rank": 2, "targets": ["experts"]}, "thin": {"rank": 3}}.items():
        training = {"steps": 4, "learning_rate": 2e-2}
        project(model={"base": base, "lora": lora}, training=training, eval={"gate": "none"})
        models[name] = carl("train", "--json").json["run_id"]
        gate.call("genome.add", source=models[name], name=name, description="Sorts words.")
    words = ["--name", "both", "--description", "A blend.", "--no-compare"]
    assert carl("genome", "compose", "wide", "thin", *words).code == 0
    assert carl("genome", "export", "both", "both").code == 0
    models["both"], server = scratch / "both", serve(base)
    prompts = [each["prompt"] for each in tiny.sorting_rows(4)]
    wanted = {name: [infer(it, each, **warm) for each in prompts] for name, it in models.items()}
    assert {name: [server.says(name, it, **warm) for it in prompts] for name in models} == wanted
    assert len({tuple(each) for each in wanted.values()}) == 4


@slow
def test_an_adapter_of_documents_continues_its_message(serve, base, made, stock):
    stock("ann", details={"documents": True, "dtype": "bfloat16"})
    server = serve(base)
    assert server.says("ann") == infer(made("ann"), raw=True)
    two = [{"role": "user", "content": "Hello"}] * 2
    assert refusal(server.chat, "ann", messages=two).param == "messages"
    assert server.warnings == ["carl.serve.dtype"]
    gate.call("consent.set", flag="traffic", value="on")
    rated = {"id": server.chat("ann").id, "score": 1, "correction": "animal"}
    assert "raw text" in server.http.post("/v1/feedback", json=rated).json()["why_not"]


@slow
def test_a_pin_that_cant_be_loaded_leaves_the_server_up(serve, base, stock, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: no kernel image")

    stock("ann")
    gate.call("genome.pin", artifact="ann")
    monkeypatch.setattr(variants.Base, "adapted", fail)
    server = serve(base)
    assert server.says("base") and server.warnings == ["carl.internal"]
    server.events.clear()


@slow
def test_each_step_down_gives_back_the_memory_that_torch_keeps(serve, base, monkeypatch):
    released, server = [], serve(base)
    monkeypatch.setattr(variants.Base, "release_memory", lambda _: released.append(True))
    set_step(1)
    until(lambda: released)
    assert server.stats()["governor"]["step"] == len(released) == 1


@slow
def test_the_benchmark_finds_each_adapter_where_it_says(tiny_model, monkeypatch):
    found, tell = [], Pager._tell

    def noting(pager, kind, artifact, was, *more):
        found.extend([was] * (kind == "fault"))
        tell(pager, kind, artifact, was, *more)

    monkeypatch.setattr(Pager, "_tell", noting)
    assert "Cold" in switching.table(switching.measure(tiny_model(), 2))
    assert found == ["archive", "archive", "disk", "disk", "ram", "ram"] * 2


@slow
def test_a_damaged_foreign_or_private_adapter_is_an_error(
    serve, base, stock, tiny_model, tmp_path, agent
):
    (ann,) = stock("ann")
    weights = store.folder_of(ann.id) / variants.WEIGHTS
    weights.chmod(0o644)
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    shelve("alien", save_adapter(tmp_path / "alien", tiny_model()), base)
    ada = Context()
    ada.principal = replace(ada.principal, kind="agent", name="ada")
    stock("bob", library=Library(ada), private=True)
    server = serve(base)
    errors = {name: refusal(server.chat, name, stream=True) for name in ("ann", "alien", "bob")}
    assert {name: (it.status_code, it.code) for name, it in errors.items()} == {
        "ann": (500, "carl.genome.damaged"),
        "alien": (400, "carl.adapter.mismatch"),
        "bob": (403, "carl.genome.private"),
    }
    assert str(store.root()) not in errors["alien"].message
    assert "bob" not in [each.id for each in server.client.models.list()]
    stock("ann")
    assert server.chat("ann").artifact == ann.id


@slow
def test_the_librarys_changes_count_while_it_runs(serve, base, made, stock):
    server = serve(base)
    (old,) = stock("ann")
    before = server.says("ann")
    gate.call("genome.pin", artifact="ann")
    new = shelve("ann", made("bob"), base, supersedes=old.id)
    until(lambda: server.moves("pin"))
    assert server.chat("ann").artifact == new.id and server.says("ann") != before
    assert server.says(old.id) == before
    gate.call("genome.rollback", artifact="ann")
    assert server.says("ann") == server.says(new.id) == before
    gate.call("genome.pin", artifact="ann", off=True)
    gate.call("genome.retire", artifact="ann")
    assert refusal(server.chat, "ann").status_code == 404


@slow
def test_auto_recalls_and_feedback_reaches_the_answer(serve, base, stock, tmp_path, monkeypatch):
    monkeypatch.setenv("CARL_EMBEDDING_MODEL", str(save_encoder(tmp_path / "encoder")))
    server = serve(base)
    assert server.chat("auto").model == "base"
    (ann,) = stock("ann", description="cat dog fox")
    stock("bob", description="apple pear plum")
    chosen = [server.chat("auto", it) for it in ("dog fox", "pear plum", "one two three")]
    assert [each.model for each in chosen] == ["ann", "bob", "base"]
    assert server.chat("auto", " " * 5000 + "pear plum").model == "bob"
    assert chosen[0].choices == server.chat("ann", "dog fox").choices

    def rate(id, **more):
        return server.http.post("/v1/feedback", json={"id": id, "score": 1} | more)

    assert rate(chosen[0].id).json()["error"]["code"] == "carl.consent.required"
    gate.call("consent.set", flag="traffic", value="on")
    *_, last = server.chat("auto", "dog fox", stream=True)
    told = rate(last.id, correction="animal").json()
    assert (told["artifact"], told["trains"], bool(last.recall)) == (ann.id, True, True)
    stock("cy", description="cat dog fox")
    before = gate.call("genome.weights")
    assert rate(server.chat("auto", "dog fox").id, score=0).is_success
    assert gate.call("genome.weights") != before
    assert (rate(chosen[0].id).status_code, rate(last.id, score=2).status_code) == (404, 400)
    raw = server.client.completions.create(model="ann", prompt=ASKED, max_tokens=2)
    assert not rate(raw.id, correction="animal").json()["trains"]


@slow
def test_the_likely_next_adapter_is_fetched_early(serve, base, made, stock):
    names = ["ann", "bob", "cy"]
    stock(*names)
    set_sizes(accelerator_cache_bytes=room_for(2, made), ram_cache_bytes=1)
    server = serve(base)
    for name in [*names, "ann"]:
        server.says(name)
    for name in ("bob", "cy", "ann"):
        until(lambda: name in server.held("accelerator"))  # noqa: B023
        server.says(name)
    until(lambda: "bob" in server.held("accelerator"))
    assert server.stats()["faults"] == 4
    assert server.stats()["prefetch"] == {"fetched": 4, "hits": 3, "hit_rate": 0.75}
    set_step(1)
    until(lambda: server.stats()["governor"]["step"] == 1)
    for name in ("bob", "cy", "ann"):
        server.says(name)
    assert server.stats()["prefetch"]["fetched"] == 4


@slow
def test_a_long_answer_lets_others_by_and_ends_with_its_client(serve, base, stock, monkeypatch):
    stock("ann", "bob")
    set_sizes(concurrency=1)
    server = serve(base)

    def requests():
        return server.stats()["requests"]

    given = {"max_tokens": 200, "n": 2, "temperature": 0.05, "seed": 1}
    alone = server.chat("ann", **given).choices
    with server.chat("ann", max_tokens=ENDLESS, stream=True):
        assert server.says("bob")
        assert server.chat("ann", **given).choices == alone
        assert requests()["paused"] >= 4 and requests()["running"] == 1
        set_sizes(concurrency=2)
        until(lambda: server.stats()["governor"]["concurrency"] == 2)
        with server.chat("bob", max_tokens=ENDLESS, stream=True):
            assert requests()["running"] == 2
            monkeypatch.setattr(seating, "MOST_WAITING", 0)
            assert refusal(server.chat, "bob").status_code == 429
            monkeypatch.setattr(seating, "MOST_WAITING", 9)
    with pytest.raises(openai.APITimeoutError):
        server.chat("ann", max_tokens=ENDLESS, timeout=0.5)
    until(lambda: (requests()["abandoned"], requests()["running"]) == (3, 0))

    stream = server.chat("ann", max_tokens=ENDLESS, stream=True)
    with ThreadPoolExecutor(1) as thread, pytest.raises(openai.APIError, match="stopping"):
        thread.submit(server.stop)
        list(stream)


@slow
@pytest.mark.parametrize("one_thread", [(), ("cpu",)])
def test_many_clients_with_room_for_one_adapter(serve, base, made, stock, monkeypatch, one_thread):
    monkeypatch.setattr(variants, "ONE_THREAD", one_thread)
    names = ["ann", "bob", "cy", "di"]
    stock(*names)
    set_sizes(
        accelerator_cache_bytes=room_for(1, made),
        ram_cache_bytes=room_for(1, made),
        disk_cache_bytes=1,
        concurrency=3,
    )
    monkeypatch.setattr(turns, "SLICE_SECONDS", 0)
    monkeypatch.setattr(variants, "LONG_PROMPT", 20)
    monkeypatch.setattr(answering, "LEAST_STINT", 4)
    monkeypatch.setattr(drawing, "LONGEST_GO", 5)
    asked = [(name, text) for text in (ASKED, "red fox " * 20) for name in [*names, "base"]]
    wanted = [infer(base if name == "base" else made(name), text) for name, text in asked]
    server = serve(base)
    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(lambda it: server.says(*it), asked * 6)) == wanted * 6
    assert not server.warnings


@slow
def test_the_command_serves_until_it_is_stopped(base, made, stock, tmp_path):
    stock("ann")
    log = tmp_path / "log"
    words = [COMMAND, "serve", "--model", base, "--port", "0", "--json"]
    environment = os.environ | {"CARL_SERVE_KEY": KEY}
    with (
        log.open("w") as errors,
        subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, env=environment) as process,
    ):
        try:
            until(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None)
            url = re.search(r"Serving (\S+)", log.read_text())[1]
            http = httpx2.Client(trust_env=False)
            with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=http) as client:
                reply = client.completions.create(model="ann", prompt=ASKED, max_tokens=8)
        finally:
            process.send_signal(signal.SIGINT)
        result = json.loads(process.communicate()[0])
    assert reply.choices[0].text == infer(made("ann"), raw=True)
    assert (process.returncode, result["faults"]) == (0, 1)
    assert "Loaded ann" in log.read_text() and KEY not in log.read_text()
