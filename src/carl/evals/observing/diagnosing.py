"""A chat model's reading of the numbers. The rules' findings stand whatever becomes of it."""

import re
from decimal import Decimal
from typing import Any

from carl.llm import choosing, costs
from carl.llm.types import Message, Request
from carl.runtime.operation import Context, Event
from carl_core.curves import span_means
from carl_core.errors import CarlError, Interrupted, as_carl_error
from carl_core.files import to_json
from carl_core.redaction import mask

POINTS = 10
MOST_STAGES = 4
SYSTEM = """\
You read the logs of a language model's post-training. For each stage you get its curves, each as \
means over equal spans from first step to last, and then the findings of fixed rules. phi is 1 \
minus entropy over its greatest possible value. `tied` is the share of groups whose completions \
all got one reward, and `truncated` the share of completions cut off. A GRPO loss near zero is \
normal. In at most 120 words of plain text, say what is most likely going on and the one thing to \
try next. Cite only numbers that you were given. Say so if they are too few to tell, or if you \
disagree with a finding."""


def diagnose(
    context: Context,
    provider: str | None,
    name: str | None,
    cap: Decimal | None,
    seen: dict[str, Any],
) -> dict[str, Any]:
    charges: list[dict[str, Any]] = []
    found: dict[str, Any] = {"text": None, "model": None, "error": None}
    context.emit(Event("activity", "Asking the chat model"))
    try:
        choice = choosing.require(context, provider, name)
        model = choosing.connect(
            context, choice, cap=cap, on=lambda charge: charges.append(costs.stored(charge))
        )
        found["model"] = model.name
        request = Request(SYSTEM, [Message("user", to_json(_facts(seen)))], max_tokens=1024)
        reply = model.complete(request, "diagnosis")
        if reply.stop == "refusal" or not (text := reply.message.text.strip()):
            raise CarlError("carl.llm.no_answer", f"{model.name} gave no reading.", "Try again.")
        found["text"] = mask(text) + " […]" * (reply.stop == "length")
    except Interrupted:
        raise
    except Exception as cause:  # noqa: BLE001 - it is shown beside the findings
        error = as_carl_error(cause)
        error.message = mask(error.message)
        found["error"] = error.to_dict()
    return found | {"cost": costs.total(charges)}


def _facts(seen: dict[str, Any]) -> dict[str, Any]:
    """No name, path or other text from the log is among them."""
    first = max(0, len(seen["stages"]) - MOST_STAGES)
    return {
        "stages": [
            {
                "stage": number,
                "steps": [stage["first_step"], stage["last_step"]],
                "curves": {
                    name: [float(f"{it:.3g}") for it in span_means(curve["values"], POINTS)]
                    for name, curve in stage["curves"].items()
                },
            }
            for number, stage in enumerate(seen["stages"][first:], first + 1)
        ],
        "findings": [
            {"stage": each["stage_index"] + 1, "finding": _unnamed(each, seen["stages"])}
            for each in seen["findings"]
            if each["stage_index"] >= first
        ],
    }


def _unnamed(finding: dict[str, Any], stages: list[dict[str, Any]]) -> str:
    index = finding["stage_index"]
    name = re.escape(f" ({stages[index]['name']})") if stages else ""
    return re.sub(f"^Stage {index + 1}(?:{name})?: ", "", finding["message"])
