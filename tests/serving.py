"""A real server for a test, on loopback, and adapters for it that need no training."""

import threading
from concurrent.futures import Future

import httpx2
import openai
import peft
import pytest
import torch
import transformers

from carl.engine.adapters import fingerprint, record_base
from carl.genome import sources
from carl.genome.serving import operations, service
from carl.runtime.operation import Context
from tests import tiny
from tests.library import put


def save_adapter(folder, base, seed=0, template=tiny.CHAT_TEMPLATE, **lora):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    weights = fingerprint(model)
    torch.manual_seed(seed)
    lora = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | lora
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight += torch.randn_like(weight) / 10
    model.save_pretrained(folder)
    tiny.tokenizer(template).save_pretrained(folder)
    record_base(weights, folder)
    return folder


def shelve(name, folder, base, description="Sorts words.", **told):
    return put(name, description, content=sources.files_in(folder), base=base, **told)


class Serving:
    def __init__(self, model, key="none", **flags):
        self.events, served = [], Future()

        def hear(event):
            self.events.append(event)
            if "url" in event.data:
                served.set_result(event.data["url"])

        def serve():
            try:
                self.result = operations.serve.function(self._context, model, 0, **flags)
            except BaseException as error:  # noqa: BLE001 - the test raises it
                served.set_exception(error)

        self._context, self._thread = Context(emit=hear), threading.Thread(target=serve)
        self._thread.start()
        self.url = served.result(120)
        self.http = httpx2.Client(base_url=self.url, trust_env=False, verify=False, timeout=120)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=self.http
        )

    def chat(self, model, text="sort this big cat", **more):
        more = {"messages": [{"role": "user", "content": text}], "max_tokens": 8} | more
        return self.client.chat.completions.create(model=model, **more)

    def says(self, model, text="sort this big cat", **more):
        return self.chat(model, text, **more).choices[0].message.content

    def stats(self):
        return self.http.get("/v1/stats").json()

    def held(self, tier):
        return [each["name"] for each in self.stats()["tiers"][tier]["adapters"]]

    def moves(self, kind):
        told = (each.data for each in self.events if each.kind == kind)
        return [(each["name"], each["from"], each["to"]) for each in told]

    @property
    def warnings(self):
        return [each.data["code"] for each in self.events if each.kind == "warning"]

    def stop(self):
        self._context.stop_requested = True
        self._thread.join()


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.delenv(operations.KEY_VARIABLE, raising=False)
    monkeypatch.setattr(service, "LOOK_SECONDS", 0)
    started = []

    def start(model, **flags):
        started.append(Serving(model, **flags))
        return started[-1]

    yield start
    for each in started:
        each.stop()
        each.http.close()
        assert "carl.internal" not in each.warnings and "carl.serve.failed" not in each.warnings
