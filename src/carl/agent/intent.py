"""What a session's first input is about, told without a model."""

import re

_SIGNS = {
    "sticky": r"sticky|remind me|overnight|(for|till|until) later|to-?do|(leave|add) an? note"
    r"|(to|on|in) the queue|^queue\b|while i'?m (away|gone|out|asleep)",
    "train": r"(re|post-?)?train(?! (set|data|split|rows|file)|\.?\w)|fine-?\s?tun(e|ing)"
    r"|teach|distil+|(run|do|start|try|launch|resume) (\w+ ){0,2}(training|sft|dpo|grpo|lora)",
    "evaluate": r"eval(uate|uation)?(?! (set|data|split|rows|file)|\.?\w)|compare|benchmark"
    r"|score|accuracy|regress\w*|(get|got|is it|any) (better|worse)|did (\w+ ){1,3}(help|improve)"
    r"|how (good|well)|test (my|the) (model|adapter)",
    "explore": r"explore|look|show|list|inspect|check|describe|summari[sz]e|read|find|search"
    r"|what('s| is) in|how many|(what|which) (data\w*|files|runs)",
}
INTENTS = (*_SIGNS, "free")


def classify(text: str) -> str:
    """The earliest in `_SIGNS` wins: to train and then evaluate is to train."""
    start = " ".join(text[:1000].lower().split())
    # A question about training asks for none.
    asks = re.match(r"(did|has|have|was|why|what|which|how (did|good|well|many))\b", start)
    for intent, signs in _SIGNS.items():
        if not (asks and intent == "train") and re.search(rf"\b({signs})\b", start):
            return intent
    return "free"
