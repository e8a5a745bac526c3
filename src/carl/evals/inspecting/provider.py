"""Our engine as one of Inspect's model providers."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from inspect_ai.log._samples import sample_active
from inspect_ai.model import (
    ChatMessage,
    GenerateConfig,
    Model,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    modelapi,
)
from inspect_ai.tool import ToolChoice, ToolInfo

from carl.data.rows import Row
from carl.engine.types import Completion, Tokens, Unrenderable
from carl.evals.inspecting import conversation
from carl.evals.inspecting.batching import Batcher, Wish
from carl.evals.measures import OPEN_ENDED_TOKENS
from carl.llm.history import as_function
from carl_core.errors import InputError
from carl_core.hashing import derive_seed

NOT_HONOURED = (
    *("top_p", "top_k", "best_of", "frequency_penalty", "presence_penalty", "logit_bias"),
    *("top_logprobs", "prompt_logprobs", "response_schema", "parallel_tool_calls", "extra_body"),
    *("verbosity", "effort", "reasoning_effort", "reasoning_mode", "reasoning_tokens"),
    *("reasoning_summary", "modalities"),
)


@dataclass
class Served:
    """One model's weights, and what was asked of them."""

    name: str
    batcher: Batcher
    system_prompt: str | None
    replies: dict[str, Completion] = field(default_factory=dict)
    """By the id that the reply has in Inspect's log."""
    ignored: set[str] = field(default_factory=set)
    temperatures: set[float] = field(default_factory=set)
    limits: set[int] = field(default_factory=set)
    answered: set[object] = field(default_factory=set)
    """The samples, by id and epoch, that have had a reply."""
    repeats: Counter[int] = field(default_factory=Counter)
    calls_tools: bool = False


class Provider(ModelAPI):
    """The weights behind it are swapped between passes, as a task may keep hold of its model."""

    def __init__(self, model_name: str) -> None:
        super().__init__(model_name)
        self.served: Served | None = None

    def serve(self, served: Served | None) -> None:
        self.served = served
        if served:
            self.model_name = served.name

    def max_connections(self) -> int:
        return self._served.batcher.connections

    def connection_key(self) -> str:
        return self.model_name

    async def count_text_tokens(self, text: str) -> int:
        return len(self._served.batcher.chat.reply(text)) - 1

    async def tokenize(self, text: str) -> list[int]:
        return list(self._served.batcher.chat.reply(text)[:-1])

    async def generate(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> ModelOutput:
        served, sample = self._served, sample_active()
        chat, prompt = served.batcher.chat, self._prompt(input, tools)
        if len(prompt) >= chat.context:
            fault = f"a prompt of {len(prompt)} tokens, and the model has room for {chat.context}"
            if not any(each.source == "generate" for each in input):
                raise Unrenderable(fault)
            # The model talked itself out of room, which the task's solver may have a way with.
            return ModelOutput.from_content(self.model_name, "", "model_length")
        served.ignored |= {name for name in NOT_HONOURED if getattr(config, name, None) is not None}
        served.ignored |= {"tool_choice"} if tool_choice not in ("auto", "none") else set()
        whose = (sample.sample.id, sample.epoch) if sample else None
        wishes = [self._wish(prompt, config, whose) for _ in range(config.num_choices or 1)]
        completions = await asyncio.gather(*map(served.batcher.complete, wishes))
        served.answered.add(whose)
        served.replies[reply_id := secrets.token_hex(6)] = completions[0]
        choices = []
        for at, (completion, wish) in enumerate(zip(completions, wishes, strict=True)):
            choices.append(conversation.choice_of(completion, wish, tools, chat, f"{reply_id}{at}"))
            choices[-1].message.model = self.model_name
            if config.logprobs:
                choices[-1].logprobs = conversation.logprobs_of(completion, chat)
        written = sum(len(each.tokens) for each in completions)
        usage = ModelUsage(
            input_tokens=len(prompt), output_tokens=written, total_tokens=len(prompt) + written
        )
        return ModelOutput(
            model=self.model_name, choices=choices, usage=usage, response_id=reply_id
        )

    @property
    def _served(self) -> Served:
        if self.served is None:
            raise RuntimeError("the model isn't loaded until the task runs")
        return self.served

    def _prompt(self, messages: list[ChatMessage], tools: list[ToolInfo]) -> Tokens:
        served, chat = self._served, self._served.batcher.chat
        if tools and not served.calls_tools:
            if cause := conversation.why_no_tools(chat):
                # Every sample would fail in the same way, so the whole evaluation ends.
                served.batcher.fault = InputError(
                    "carl.inspect.no_tools",
                    f"The task gives {served.name} tools, and {cause}.",
                    "Use a model that calls tools, such as ibm-granite/granite-4.0-350m.",
                )
                raise served.batcher.fault
            served.calls_tools = True
        conversation.check_is_text(messages)
        turns = [
            turn | {"content": chat.inert(turn["content"])} if turn["role"] == "tool" else turn
            for turn in conversation.turns_of(messages)
        ]
        functions = [as_function(each) for each in conversation.tools_of(tools)]
        shown = Row(0, turns).with_system_prompt(served.system_prompt)
        return chat.prompt(shown.messages, functions or None)

    def _wish(self, prompt: Tokens, config: GenerateConfig, whose: object) -> Wish:
        served = self._served
        limit, temperature = config.max_tokens or OPEN_ENDED_TOKENS, config.temperature or 0.0
        if limit < 1 or temperature < 0:
            raise ValueError(f"max_tokens is {limit} and temperature is {temperature}")
        served.limits.add(limit)
        served.temperatures.add(temperature)
        # A sample that asks the same thing again wants another draw.
        served.repeats[asked := derive_seed(config.seed or 0, whose, prompt)] += 1
        stream = derive_seed(asked, served.repeats[asked])
        return Wish(prompt, limit, temperature, stream, [*filter(None, config.stop_seqs or ())])


_registered = cast(Callable[[str], Provider], modelapi("carl")(Provider))


def new_model(name: str) -> tuple[Model, Provider]:
    provider = _registered(name)
    # Part of the key of Inspect's cache, which must not answer for other weights of the same name.
    return Model(provider, GenerateConfig(), {"evaluation": secrets.token_hex(8)}), provider
