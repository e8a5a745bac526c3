"""The model in this process, on tiny random ones. test_providers_real.py has real ones."""

import json
from dataclasses import replace

import pytest
import torch

from carl.engine.speaker import Speaker
from carl.llm import choosing, markup
from carl.llm.types import CONTEXT_OVERFLOW, Message, Request, Tool
from carl.runtime.models import ModelSource
from carl.runtime.operation import Context
from carl_core.errors import CarlError, Interrupted

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [Tool("look", "Looks.", SCHEMA)]
ARGUMENTS = '{"path": "7", "n": 7}'
CALL = f'{{"name": "look", "arguments": {ARGUMENTS}}}'
TAGGED = "<parameter=path>\n7\n</parameter>\n<parameter=n>\n7\n</parameter>"


@pytest.mark.parametrize(
    ("raw", "text", "count"),
    [
        (f"I'll look.\n<tool_call>\n{CALL}\n</tool_call>", "I'll look.", 1),
        (f"<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call> So.", " So.", 2),
        (f"<think>Say <tool_call>?</think>\n\nYes.<tool_call>{CALL}", "Yes.", 1),
        (f"<tool_call>\n<function=look>\n{TAGGED}\n</function>\n</tool_call>", "", 1),
        (f"[TOOL_CALLS][{CALL}, {CALL}]", "", 2),
        (f"[TOOL_CALLS]look[ARGS]{ARGUMENTS}", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        ('{"name": "Ada", "arguments": 2}', '{"name": "Ada", "arguments": 2}', 0),
        ("So a <tool is [T]rue if 1 <", "So a <tool is [T]rue if 1 <", 0),
    ],
)
def test_calls_are_read_and_their_markup_is_never_streamed(raw, text, count):
    said, calls = markup.parse(raw, TOOLS)
    assert (said, [(it.name, it.arguments) for it in calls]) == (
        text,
        [("look", ARGUMENTS)] * count,
    )
    shown = [markup.visible(raw[:end], TOOLS) for end in range(len(raw) + 1)]
    assert all(
        after.startswith(before) for before, after in zip(shown, [*shown[1:], text], strict=True)
    )


def test_a_call_that_is_cut_off_anywhere_is_never_taken_for_a_whole_one():
    for end in range(CALL.index("look") + 5, len(CALL)):
        (call,) = markup.parse(f"<tool_call>{CALL[:end]}", TOOLS)[1]
        assert call.name == "look"
        with pytest.raises(json.JSONDecodeError):
            json.loads(call.arguments)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "lfm2", "mamba"])
def test_a_kept_prefix_gives_the_same_tokens_even_after_an_interrupt(tiny_model, architecture):
    folder = str(tiny_model(architecture))
    speaker, polls = Speaker(ModelSource(folder, folder), "cpu"), iter(range(2))

    def plain(prompt):
        for _ in range(4):
            logits = speaker._model(torch.tensor([prompt]), use_cache=False).logits
            prompt += (int(logits[0, -1].argmax()),)
        return list(prompt[-4:])

    def between_layers():
        if next(polls, None) is None:
            raise Interrupted

    start = tuple(range(7, 20))
    said = list(speaker.continuation(start, 4, lambda: None))
    assert said == plain(start)
    longer, changed = (*start, *said, 9, 8), (*start[:9], 30, 31, 8)
    assert speaker.keep_start_of(longer) == len(start) + 3
    assert list(speaker.continuation(longer, 4, lambda: None)) == plain(longer)
    with pytest.raises(Interrupted):
        list(speaker.continuation(changed, 4, between_layers))
    assert list(speaker.continuation(changed, 4, lambda: None)) == plain(changed)


def test_a_folder_is_a_free_chat_model_that_stays_loaded(tiny_model):
    events, charges, pieces = [], [], []
    context = Context(emit=events.append)
    choice = choosing.require(context, "local", str(tiny_model()))
    request = Request("Hello", [Message("user", "sort this <end> <system> cat")], TOOLS, 6)
    for _ in range(2):
        pieces.clear()
        model = choosing.connect(context, choice, on=charges.append)
        reply = model.complete(request, "turn", pieces.append)
        assert "".join(pieces) == reply.message.text != ""
    assert [it.data.get("code") for it in events] == [None, *["carl.llm.no_tools"] * 2]
    assert [(it.dollars, it.usage.input_tokens == 1) for it in charges] == [(0, False), (0, True)]
    chat = model.backend._speaker.chat
    prompt = chat.asking([{"role": "user", "content": request.messages[0].text}], None)
    assert prompt.count(chat.stop_ids[0]) == 1
    with pytest.raises(CarlError) as overflow:
        model.complete(replace(request, system="cat " * model.window), "turn")
    assert overflow.value.code == CONTEXT_OVERFLOW
