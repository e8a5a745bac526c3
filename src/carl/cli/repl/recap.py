"""The end of a session, shown when it is resumed."""

from typing import Any

from carl.cli.repl.markdown import Inert
from carl.cli.repl.screen import Screen, called, echo
from carl_core.redaction import excerpt

TURNS, REPLIES_OF_A_TURN, LONGEST_REPLY = 2, 4, 1200
CUT_SHORT = "\n\n[interrupted]"
Message = dict[str, Any]


def recap(session: dict[str, Any], screen: Screen) -> None:
    screen.tell(f"Session {session['id'][:8]}, turn {session['turns']}: {session['title']}", "dim")
    messages = session["messages"]
    starts = [at for at, each in enumerate(messages) if each["role"] == "user"][-TURNS:]
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        _turn(messages[start:end], screen)


def _turn(messages: list[Message], screen: Screen) -> None:
    typed = messages[0]["text"].partition("\n\n<attached>")[0].partition("\n\n(Paths")[0]
    screen.write(screen.wrapped(echo(excerpt(typed, 400)), indent=2))
    for reply in [each for each in messages if each["role"] == "assistant"][-REPLIES_OF_A_TURN:]:
        if said := reply["text"].removesuffix(CUT_SHORT).strip():
            shown = excerpt(said, LONGEST_REPLY) + "…" * (len(said) > LONGEST_REPLY)
            screen.write("\n" + screen.drawn(Inert(shown)))
        for call in reply["calls"]:
            arguments = " ".join(excerpt(call["arguments"], 120).split())
            line = f"{excerpt(call['name'], 60).replace('_', ' ')} {arguments}"
            screen.write("\n" + screen.wrapped(called(line), indent=2))
    last = messages[-1]
    if last["role"] != "assistant" or last["calls"] or last["text"].endswith(CUT_SHORT):
        screen.tell("That turn ended before its answer did.", "yellow")
