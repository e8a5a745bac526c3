"""What the coherence gate reads from a real model's answers. The questions are model-written."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from carl.runtime.watching.presence import recent
from carl_core import presence
from carl_core.errors import Refused
from carl_core.steps import Step
from paper.chains_scene import Agent, scene

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = (
    "France:Paris Japan:Tokyo Italy:Rome Egypt:Cairo Canada:Ottawa Australia:Canberra "
    "Turkey:Ankara Nigeria:Abuja Morocco:Rabat Bhutan:Thimphu Eritrea:Asmara Belize:Belmopan "
    "Tuvalu:Funafuti Malawi:Lilongwe Suriname:Paramaribo Comoros:Moroni Palau:Ngerulmud "
    "Vermont:Montpelier Kentucky:Frankfort Missouri:Jefferson Nevada:Carson Delaware:Dover "
    "Manitoba:Winnipeg Saskatchewan:Regina Nunavut:Iqaluit Yukon:Whitehorse Hesse:Wiesbaden "
    "Thuringia:Erfurt Saxony:Dresden Styria:Graz Umbria:Perugia Basilicata:Potenza "
    "Calabria:Catanzaro Asturias:Oviedo Cantabria:Santander Sonora:Hermosillo Tabasco:Villahermosa "
    "Nayarit:Tepic Tocantins:Palmas Pernambuco:Recife Nagaland:Kohima Tripura:Agartala "
    "Mizoram:Aizawl Gansu:Lanzhou Guizhou:Guiyang Qinghai:Xining Sarawak:Kuching Limpopo:Polokwane"
)
"""Each with a word that a right answer holds."""


def once(work: Callable[..., Any]) -> Callable[..., Any]:
    made: list[Any] = []

    def again(*given: Any) -> Any:
        made[:] = made or [work(*given)]
        return made[0]

    return again


def ask(agent: Agent, place: str, tokens: int = 24) -> Step:
    prompt = f"What is the capital of {place}?"
    step = agent.step("infer", model=MODEL, prompt=prompt, max_new_tokens=tokens, device="cpu")
    assert step.coherence, step.error
    return step


def judged(steps: Sequence[Step]) -> dict[str, Any]:
    try:
        passes = bool(presence.CoherenceGate[None](lambda _: steps)(None))
    except Refused:
        passes = False
    found = presence.read(steps)
    rate = presence.channel(steps)["success_rate"]
    return {"r": found.r, "source": found.source, "success_rate": rate, "passes": passes}


def session(first: Agent, script: str) -> list[Step]:
    """`a` is an answer and `1` one of a single token, `d` a denial and `l` a look at the runs."""
    agent = Agent(first.folder)
    moves: dict[str, Callable[[], object]] = {
        "a": lambda: ask(agent, "France"),
        "1": lambda: ask(agent, "France", 1),
        "d": agent.be_denied,
        "l": lambda: agent.call("run.list"),
    }
    for move in script:
        moves[move]()
    return recent(agent.session)


SESSIONS = {
    "16 denials": "d" * 16,
    "16 denials, then 8 idle looks": "d" * 16 + "l" * 8,
    "One answer, then 16 denials": "a" + "d" * 16,
    "One reply of one token, then 16 calls that succeed": "1" + "l" * 16,
}


def measure() -> dict[str, Any]:
    from carl.engine import opening

    answers, steps = [], dict[bool, list[Step]]({True: [], False: []})
    with scene({}) as agent, ExitStack() as stack:
        # Loading the model for each answer would take most of the time, and change nothing.
        for name in ("open_chat", "open_policy"):
            stack.enter_context(patch.object(opening, name, once(getattr(opening, name))))
        for place, answer in (each.split(":") for each in CAPITALS.split()):
            step = ask(agent, place)
            assert step.coherence
            reply = step.output["completion"]
            right = bool(re.search(rf"\b{answer}\b", reply))
            steps[right].append(step)
            found = {"r": step.coherence.kuramoto_r, "phi": step.coherence.phi, "right": right}
            answers.append({"place": place, "reply": reply} | found)
        chains = {
            "The last 16 right answers": steps[True],
            "The last 16 wrong answers": steps[False],
        }
        chains |= {name: session(agent, script) for name, script in SESSIONS.items()}
    return {"answers": answers, "chains": {name: judged(it) for name, it in chains.items()}}
