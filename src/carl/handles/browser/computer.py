"""Anthropic's computer-use actions, as requests to a page. The screen is the page's viewport."""

from collections.abc import Mapping, Sequence
from typing import Any

from carl.handles.browser import keys
from carl_core.errors import InputError

WIDTH, HEIGHT = 1280, 800
NOTCH = 100
"""Pixels in one click of the wheel."""
LONGEST_WAIT = 30
DIRECTIONS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
CLICKS = {
    "left_click": ("left", 1),
    "right_click": ("right", 1),
    "middle_click": ("middle", 1),
    "double_click": ("left", 2),
    "triple_click": ("left", 3),
}
LOOKS = ("screenshot", "zoom", "cursor_position", "wait")
ACTIONS = (
    *(*LOOKS, *CLICKS, "mouse_move", "left_click_drag", "left_mouse_down", "left_mouse_up"),
    *("scroll", "type", "key", "hold_key"),
)
_ELSEWHERE = {
    "navigate": "Use browser_navigate.",
    "new_tab": "Use browser_open.",
    "list_tabs": "Use browser_list.",
    "switch_tab": "Name the page that you mean, from browser_list.",
    "close_tab": "Use browser_close.",
    "form_input": "Use browser_type.",
    "scroll_to": "Use browser_scroll.",
    "hover": "Use mouse_move.",
    "file_upload": "A page is never given a file. Ask the person.",
    **dict.fromkeys(["find", "read_page", "get_page_text"], "Use browser_text."),
    **dict.fromkeys(
        ["javascript_exec", "read_console", "read_network"],
        "It could show a secret. Use browser_text or a screenshot.",
    ),
}
_ADDRESS_BAR = ("l", "t", "n", "w", "r", "Tab", "F4")

Request = dict[str, Any]


def request(action: str, given: Mapping[str, Any]) -> Request:
    def needed(name: str) -> Any:
        if given[name] is None:
            raise _invalid(f"{action} needs `{name}`.", "Give it.")
        return given[name]

    at = point(given["coordinate"]) if given["coordinate"] else None
    if action in CLICKS:
        button, count = CLICKS[action]
        return {"do": "click", "target": at, "button": button, "count": count, "held": _held(given)}
    match action:
        case "screenshot":
            return {"do": "screenshot"}
        case "zoom":
            return {"do": "screenshot", "region": _region(needed("region"))}
        case "cursor_position":
            return {"do": "move", "to": None}
        case "mouse_move":
            return {"do": "move", "to": point(needed("coordinate"))}
        case "left_click_drag":
            # The oldest tool drags from wherever the cursor is.
            start = point(given["start_coordinate"]) if given["start_coordinate"] else None
            to = point(needed("coordinate"))
            return {"do": "drag", "start": start, "to": to, "held": _held(given)}
        case "left_mouse_down" | "left_mouse_up":
            return {"do": "button", "down": action == "left_mouse_down", "at": at}
        case "scroll":
            by = wheel(needed("scroll_direction"), needed("scroll_amount") * NOTCH)
            return {"do": "scroll", "target": at, "by": by, "held": _held(given)}
        case "type":
            return {"do": "type", "target": None, "text": needed("text")}
        case "key":
            return {"do": "keys", "chords": _in_the_page(needed("text"), given["repeat"])}
        case "hold_key":
            seconds = _seconds(needed("duration"))
            return {"do": "keys", "chords": _in_the_page(needed("text"), 1), "seconds": seconds}
        case "wait":
            return {"do": "wait", "seconds": _seconds(needed("duration"))}
    hint = _ELSEWHERE.get(action, f"The actions are {', '.join(ACTIONS)}.")
    raise _unsupported(f"The action '{action}' is not supported.", hint)


def point(given: Sequence[int]) -> list[int]:
    if len(given) != 2 or not (0 <= given[0] < WIDTH and 0 <= given[1] < HEIGHT):
        raise _invalid(
            f"{list(given)} is no point on a screen of {WIDTH} by {HEIGHT}.",
            "Give x and y from the top left. Scroll to what lies outside.",
        )
    return list(given)


def wheel(direction: str, pixels: int) -> list[int]:
    if direction not in DIRECTIONS:
        raise _invalid(f"There is no direction '{direction}'.", "Give up, down, left or right.")
    if not 0 <= pixels <= 10**7:
        raise _invalid("That amount is out of range.", "Give a small one, that isn't negative.")
    return [pixels * each for each in DIRECTIONS[direction]]


def _held(given: Mapping[str, Any]) -> list[str]:
    return keys.modifiers(given["text"] or given["key"])


def _in_the_page(text: str, repeat: int) -> list[list[str]]:
    chords = keys.chords(text, repeat)
    for *held, key in chords:
        travels = held == ["Alt"] and key in ("ArrowLeft", "ArrowRight")
        if travels or key == "F5" or (key in _ADDRESS_BAR and {*held} - {"Shift"}):
            raise _unsupported(
                f"'{text}' is not supported: there is only the page, with no address bar or tabs.",
                "Use browser_navigate, browser_open or browser_close.",
            )
    return chords


def _region(given: Sequence[int]) -> list[int]:
    if len(given) != 4 or not (
        0 <= given[0] < given[2] <= WIDTH and 0 <= given[1] < given[3] <= HEIGHT
    ):
        raise _invalid(
            f"{list(given)} is no region of a screen of {WIDTH} by {HEIGHT}.",
            "Give x0, y0, x1, y1: the top left corner, then the bottom right.",
        )
    return list(given)


def _seconds(duration: float) -> float:
    if not 0 <= duration <= LONGEST_WAIT:
        raise _invalid(f"A duration is from 0 to {LONGEST_WAIT} seconds.", "Repeat a shorter one.")
    return duration


def _invalid(message: str, hint: str) -> InputError:
    return InputError("carl.usage.invalid", message, hint)


def _unsupported(message: str, hint: str) -> InputError:
    return InputError("carl.browser.unsupported", message, hint)
