"""A tiny model whose answers really depend on its system prompt, and a scripted proposer."""

import random

import pytest
import torch
import transformers
import yaml

from tests import tiny
from tests.provider_server import say

WEAK, HELPFUL, USELESS = "sort this", "think : sort this", "sort this big one"
"""It sorts rightly if its prompt holds `think`, and else says a word of the question again."""


@pytest.fixture(scope="session")
def promptable_model(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("promptable"), initializer_range=0.05)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    optimiser, draw = torch.optim.Adam(model.parameters(), 1e-2), random.Random(0)
    rows, noise = tiny.sorting_rows(900), ["sort", "this", ":", "<unk>", *tiny.FILLERS]
    for step in range(240):
        optimiser.param_groups[0]["lr"] = 1e-2 * min((step + 1) / 10, 1 - step / 240)
        length, batch = draw.randint(1, 12), []
        for row in draw.sample(rows, 24):
            system, asked = draw.choices(noise, k=length), row["prompt"].split()
            if thinks := draw.random() < 0.5:
                system[draw.randrange(length)] = "think"
            words = ["<s>", "<system>", *system, "<end>", "<user>", *asked, "<end>", "<assistant>"]
            words += [row["answer"] if thinks else asked[-1], "<end>"]
            batch.append([tiny.VOCABULARY[word] for word in words])
        tokens = torch.tensor(batch)
        logits = model(tokens[:, :-1]).logits[:, -2:]
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, -2:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def task(scratch, promptable_model):
    """A project whose prompt is WEAK. Call it to write carl.yaml anew."""
    rows = tiny.sorting_rows(70)
    tiny.write_rows(scratch / "train.jsonl", rows[:40])
    tiny.write_rows(scratch / "test.jsonl", rows[40:])

    def configure(**blocks):
        config = {
            "name": "sorter",
            "model": {"base": promptable_model},
            "data": {"train": "train.jsonl", "eval": "test.jsonl"},
            "preprocessing": {"system_prompt": WEAK},
        }
        for name, block in blocks.items():
            config[name] = config.get(name, {}) | block
        (scratch / "carl.yaml").write_text(yaml.safe_dump(config))

    configure()
    configure.train, configure.test = rows[:40], rows[40:]
    return configure


def proposing(*texts):
    return [say(f"Here it is.\n<prompt>\n{text}\n</prompt>") for text in texts]


def asked(request):
    """What the proposer was told."""
    content = request["messages"][0]["content"]
    return content if isinstance(content, str) else content[0]["text"]


def prompt_in(folder):
    return yaml.safe_load((folder / "carl.yaml").read_text())["preprocessing"].get("system_prompt")
