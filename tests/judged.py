"""Scripted judges, behind the provider server."""

import json
import re
from pathlib import Path

import pytest

from tests import tiny
from tests.provider_server import say

MODELS = ("claude-a", "gpt-b", "qwen-c")
ROWS = [
    {"prompt": "Capital of France?", "answer": "Paris", "completion": "It is Paris."},
    {"prompt": "Capital of Peru?", "answer": "Lima", "completion": "It is Quito."},
    {"prompt": "6 x 7?", "answer": "42", "completion": "That makes 42."},
    {"prompt": "Who wrote Emma?", "answer": "Jane Austen", "completion": "Austen did."},
]


def fenced(body):
    """The pieces of material in a request, by name."""
    content = body["messages"][-1]["content"]
    text = content if isinstance(content, str) else content[0]["text"]
    found = re.findall(r"<(\w+)-(\w{10})>\n(.*?)\n</\1-\2>", text, re.DOTALL)
    return {name: inside for name, _, inside in found}


def verdict(word):
    return say(f"{word}\nThat is my view.")


def fair(body):
    """Right is whatever has the reference's last word."""
    parts = fenced(body)
    if "answer" in parts:
        return verdict("PASS" if parts["reference"].split()[-1] in parts["answer"] else "FAIL")
    first, second = (parts["reference"].split()[-1] in parts[f"answer_{it}"] for it in "AB")
    return verdict("TIE" if first == second else "A" if first else "B")


def each(*behaviours):
    """One for each of `MODELS`: a reply, or a function of the request."""

    def reply(body):
        own = behaviours[MODELS.index(body["model"])]
        return own(body) if callable(own) else own

    return reply


def flags(provider="openai", models=MODELS):
    return [word for model in models for word in ("--judge", f"{provider}:{model}")]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.fixture
def judges(provider, scratch):
    provider.use("openai")
    provider.otherwise = fair
    tiny.write_rows(scratch / "said.jsonl", ROWS)
    return provider


@pytest.fixture
def score(carl, judges):
    def run(*words, file="said.jsonl"):
        named = [] if "--judge" in words else flags()
        return carl("eval", "score", file, *named, *words, "--json")

    return run
