"""Keys as people, xdotool and browsers name them, in Playwright's names."""

import re

from carl_core.errors import InputError, nearest

MODIFIERS = ("Control", "Shift", "Alt", "Meta")
MOST = 100
_SAME = (
    *MODIFIERS,
    *("Enter", "Tab", "Escape", "Backspace", "Delete", "Insert", "Home", "End", "Space"),
    *("PageUp", "PageDown", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight", "CapsLock"),
    *(f"F{number}" for number in range(1, 13)),
)
_OTHERS = (
    "ctrl=Control ctl=Control option=Alt cmd=Meta command=Meta super=Meta win=Meta return=Enter "
    "esc=Escape del=Delete ins=Insert prior=PageUp next=PageDown pgup=PageUp pgdn=PageDown "
    "up=ArrowUp down=ArrowDown left=ArrowLeft right=ArrowRight menu=ContextMenu plus=+ add=+ "
    "minus=- subtract=- equal== comma=, period=. decimal=. slash=/ divide=/ backslash=\\ "
    "semicolon=; colon=: apostrophe=' quotedbl=\" grave=` asciitilde=~ exclam=! at=@ numbersign=# "
    "dollar=$ percent=% asciicircum=^ ampersand=& asterisk=* multiply=* parenleft=( parenright=) "
    "underscore=_ bracketleft=[ bracketright=] braceleft={ braceright=} bar=| less=< greater=> "
    "question=?"
)
_NAMES = {name.lower(): name for name in _SAME} | dict(it.split("=", 1) for it in _OTHERS.split())


def chords(text: str, repeat: int = 1) -> list[list[str]]:
    """`ctrl+a Delete` is two chords, of which the first has two keys."""
    words = re.sub(r"(?<=\w) ?\+ ?(?=\w)", "+", text).split()
    if not 1 <= len(words) * repeat <= MOST:
        raise _invalid(f"Give from 1 to {MOST} key presses.", "Such as Enter, or 'ctrl+a Delete'.")
    return [_chord(word) for word in words] * repeat


def modifiers(text: str | None) -> list[str]:
    held = [key for chord in chords(text) for key in chord] if text else []
    if not {*held} <= {*MODIFIERS}:
        raise _invalid("Only ctrl, shift, alt and super can be held.", "Such as ctrl+shift.")
    return held


def _chord(word: str) -> list[str]:
    keys = [_key(each) for each in re.split(r"(?<=[^+])\+(?=.)", word)]
    if not {*keys[:-1]} <= {*MODIFIERS}:
        # Tab+End+Backspace would edit a field whose contents nobody had looked at.
        raise _invalid("Only ctrl, shift, alt and super can be held.", "Put spaces between keys.")
    if len(keys) > 1 and len(keys[-1]) == 1:
        # In ctrl+A the capital is only a way of writing.
        keys[-1] = keys[-1].upper() if "Shift" in keys else keys[-1].lower()
    return keys


def _key(written: str) -> str:
    name = written if len(written) == 1 else re.sub(r"^kp_|_[lr]$|[_-]", "", written.lower())
    if len(name) == 1 and name.isascii() and name.isprintable():
        return name
    if name not in _NAMES:
        close = nearest(name, _NAMES)
        hint = f"Did you mean {_NAMES[close]}? " if close else ""
        raise _invalid(f"There is no key '{written}'.", f"{hint}For text, use `carl browser type`.")
    return _NAMES[name]


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)
