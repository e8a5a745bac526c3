"""An Ollama Modelfile. Its Go template is worked out from what the Jinja one renders."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from carl.engine.export.types import Messages
from carl.engine.types import Unrenderable

NAME = "Modelfile"
Render = Callable[[Messages], str]

_ROLES = {"s": "system", "u": "user", "a": "assistant"}
_MARK = re.compile(r"CarlMark\d")
_TEMPLATE = """\
{{ if .System }}%s{{ .System }}%s
{{- else }}%s
{{- end }}
{{- range $i, $message := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $last }}%s{{ else }}%s{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}%s{{ end }}
{{- end }}
{{- end }}"""


@dataclass(frozen=True)
class Frame:
    """The text around a conversation's messages."""

    opening: str
    around_system: tuple[str, str] | None
    before_reply: str
    after_reply: str
    cue: str

    def render(self, messages: Messages) -> str:
        """What Ollama makes of `template`."""
        texts = [message["content"] for message in messages]
        has_system = messages[0]["role"] == "system"
        text = texts.pop(0).join(self.around_system or ("", "")) if has_system else self.opening
        for at, content in enumerate(texts[:-1]):
            text += content + (self.after_reply if at % 2 else self.before_reply)
        return str(text + texts[-1] + self.cue)

    def template(self) -> str:
        # A format with no system role takes it as the start of the first message.
        before, after = self.around_system or (self.opening, "\n\n")
        parts = (before, after, self.opening, self.cue, self.before_reply, self.after_reply)
        return _TEMPLATE % tuple(map(_literal, parts))


def frame_of(render: Render) -> Frame | None:
    """None if the template does more to a message than put text around it."""
    single, system, several = (_gaps(render, roles) for roles in ("u", "su", "uau"))
    if not single:
        return None
    opening, cue = single
    before_reply, after_reply = several[1:3] if several else (cue, opening)
    around_system = (system[0], system[1]) if system else None
    return Frame(opening, around_system, before_reply, after_reply, cue)


def is_exact(frame: Frame, render: Render) -> bool:
    """Some templates move the system prompt, or treat one turn differently from the next."""
    longer = [_marked("uauau"), *([_marked("suauau")] if frame.around_system else [])]
    try:
        return all(frame.render(messages) == render(messages) for messages in longer)
    except Unrenderable:
        return False


def compose(file: str, frame: Frame, system_prompt: str | None, stops: Sequence[str]) -> str:
    lines = [f"FROM ./{file}", f'TEMPLATE """{frame.template()}"""']
    if system_prompt and _can_be_quoted(system_prompt):
        lines.append(f'SYSTEM """{system_prompt}"""')
    elif system_prompt:
        lines.append("# SYSTEM can't hold this system prompt as it is, so TEMPLATE supplies it.")
    lines += [
        f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop
    ]
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


def _marked(roles: str) -> Messages:
    return [{"role": _ROLES[role], "content": f"CarlMark{at}"} for at, role in enumerate(roles)]


def _gaps(render: Render, roles: str) -> list[str] | None:
    messages = _marked(roles)
    try:
        text = render(messages)
    except Unrenderable:
        return None
    in_order = _MARK.findall(text) == [message["content"] for message in messages]
    return _MARK.split(text) if in_order else None


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, and its parser drops what isn't printable."""
    return '"""' not in text and text.replace("\n", "").isprintable()


def _literal(text: str) -> str:
    """As a Go string with no quote inside, which neither Go nor the Modelfile can misread."""

    def escaped(letter: str) -> str:
        if letter.isprintable() and letter not in '"\\':
            return letter
        return {"\n": r"\n", '"': r"\x22"}.get(letter, rf"\U{ord(letter):08x}")

    return '{{ "' + "".join(map(escaped, text)) + '" }}' if text else ""
