"""`carl browser`: open, navigate, click, type, type-secret, keys, scroll, screenshot, text, …"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

from carl.handles.browser import computer as mapping
from carl.handles.browser import pages
from carl.handles.browser.keys import chords
from carl.handles.secrets import using
from carl.handles.table import holder
from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import InputError, Refused

HISTORY = ("back", "forward", "reload")
LONGEST_TEXT = 64 * 1024
_TARGET = "An element's number from the page's text, its label, a CSS selector, or x,y."

Result = dict[str, Any]
Arguments = Mapping[str, Any]
Page = Annotated[str, About("A page's handle. By default, your newest.", positional=True)]
OnPage = Annotated[str, About("A page's handle. By default, your newest.", metavar="PAGE")]
Target = Annotated[str, About(_TARGET, positional=True)]
AllowPrivate = Annotated[
    Sequence[str], About("A host that may have a private address. Repeatable.", metavar="HOST")
]
Submit = Annotated[bool, About("Then press Enter.")]
Point = Annotated[Sequence[int], About("x and y, in pixels from the top left.")]


def _opens(context: Context, arguments: Arguments) -> Iterator[Use]:
    yield Use("write")
    yield from pages.reaching(arguments["url"], arguments["allow_private"], {})


def _acts(context: Context, arguments: Arguments) -> Iterator[Use]:
    """What the page then asks for is put to the policy as it comes, by its host."""
    yield Use("write")
    record = pages.record_of(context, arguments["page"])
    if record.get("host") and record["host"] not in record["private"]:
        yield Use("network", host=record["host"])


def _navigates(context: Context, arguments: Arguments) -> Iterator[Use]:
    if arguments["url"] in HISTORY:
        yield from _acts(context, arguments)
        return
    yield Use("write")
    record = pages.record_of(context, arguments["page"])
    yield from pages.reaching(arguments["url"], arguments["allow_private"], record)


@operation(_opens)
def open_page(
    context: Context,
    url: Annotated[str, About("An http(s) URL.", positional=True)],
    allow_private: AllowPrivate = (),
    ttl: Annotated[float, About("How long the page lasts.", metavar="SECONDS")] = pages.DEFAULT_TTL,
) -> Result:
    """It has cookies of its own. Next, read it with browser_text."""
    return pages.create(context, url, allow_private, ttl)


@operation(_navigates)
def navigate(
    context: Context,
    url: Annotated[str, About("An http(s) URL, or back, forward or reload.", positional=True)],
    page: OnPage = "last",
    allow_private: AllowPrivate = (),
) -> Result:
    if url not in HISTORY:
        return pages.go(context, page, "browser.navigate", url, allow_private)
    if allow_private:
        raise InputError("carl.usage.invalid", "--allow-private goes with a URL.", "Give the URL.")
    return pages.act(context, page, "browser.navigate", "travel", way=url)


@operation(_acts)
def click(
    context: Context,
    target: Target,
    page: OnPage = "last",
    confirm: Annotated[bool, About("Say OK if the page asks whether you are sure.")] = False,
) -> Result:
    where = _target(target)
    return pages.act(context, page, "browser.click", "click", target=where, confirm=confirm)


@operation(_acts)
def type_text(
    context: Context,
    target: Target,
    text: Annotated[str, About("What the field is to hold, or a list's option.", positional=True)],
    page: OnPage = "last",
    submit: Submit = False,
) -> Result:
    """It replaces what is there. For a password, use browser_type-secret."""
    if len(text) > LONGEST_TEXT:
        raise InputError(
            "carl.usage.invalid", f"The text is over {LONGEST_TEXT} characters.", "Type less."
        )
    where = _target(target)
    return pages.act(context, page, "browser.type", "type", target=where, text=text, submit=submit)


def _origin(context: Context, secret: str) -> str:
    handle = using.VAULT.find(using.resolve(secret), holder(context))
    if not (handle.value and using.is_live(handle)):
        # It refuses, and says how the secret ended.
        using.VAULT.use(handle.ref, holder(context), "type")
    if not (origin := (handle.value or {}).get("origin")):
        raise Refused(
            "carl.secret.no_origin",
            f"{handle.label} belongs to no site, so it is typed on none.",
            f"The person can bind it: `carl secret set {handle.label} --origin URL --force`.",
        )
    return str(origin)


def _types_a_secret(context: Context, arguments: Arguments) -> Iterator[Use]:
    host = urlsplit(_origin(context, arguments["secret"])).hostname
    private = pages.record_of(context, arguments["page"]).get("private", ())
    yield Use("secret", host=host, private=host in private)
    yield from _acts(context, arguments)


def _which_and_where(context: Context, arguments: Arguments, allowed: object) -> str:
    """By its name, since the call may give only a handle."""
    name = using.VAULT.find(using.resolve(arguments["secret"]), holder(context)).label
    return f"Types {name}, only on {_origin(context, arguments['secret'])}."


@operation(_types_a_secret, preview=_which_and_where)
def type_secret(
    context: Context,
    target: Target,
    secret: Annotated[str, About("Its name, from the list of secrets.", positional=True)],
    page: OnPage = "last",
    submit: Submit = False,
) -> Result:
    """You never see the value."""
    # By its handle, so that the origin and the value are one secret's.
    where, handle = _target(target), using.resolve(secret)
    origin = _origin(context, handle)
    page = pages.VAULT.find(pages.resolve(context, page), holder(context)).ref
    given = {"target": where, "origin": origin, "value": using.reveal(context, handle, "type")}
    return pages.act(context, page, "browser.type-secret", "secret", submit=submit, **given)


@operation(_acts)
def keys(
    context: Context,
    keys: Annotated[str, About("Such as Enter, or 'ctrl+a Delete'.", positional=True)],
    page: OnPage = "last",
    target: Annotated[str | None, About(f"Focus this first. {_TARGET}")] = None,
) -> Result:
    where = None if target is None else _target(target)
    return pages.act(context, page, "browser.keys", "keys", chords=chords(keys), target=where)


@operation(_acts)
def scroll(
    context: Context,
    direction: Annotated[str, About("down, up, left or right.", positional=True)] = "down",
    pixels: Annotated[int, About("How far.", metavar="N")] = 700,
    page: OnPage = "last",
    target: Annotated[str | None, About(f"Bring this into view, and scroll it. {_TARGET}")] = None,
) -> Result:
    where = [mapping.WIDTH // 2, mapping.HEIGHT // 2] if target is None else _target(target)
    by = mapping.wheel(direction, pixels)
    return pages.act(context, page, "browser.scroll", "scroll", target=where, by=by)


@operation({"read", "write"})
def screenshot(context: Context, page: Page = "last") -> Result:
    return pages.act(context, page, "browser.screenshot", "screenshot")


@operation({"read"}, unrecorded=("text", "elements"))
def text(context: Context, page: Page = "last") -> Result:
    """It numbers what can be clicked or typed in."""
    return pages.act(context, page, "browser.text", "text")


@operation({"read"})
def list_pages(context: Context) -> list[Result]:
    return [each.to_dict() for each in reversed(pages.live(context))]


@operation({"write"})
def close(context: Context, page: Page = "last") -> Result:
    return pages.VAULT.revoke(pages.resolve(context, page), holder(context)).to_dict()


def _computes(context: Context, arguments: Arguments) -> Iterator[Use]:
    if arguments["action"] in mapping.LOOKS:
        return iter([Use("read"), Use("write")])
    return _acts(context, arguments)


@operation(_computes)
def computer(
    context: Context,
    action: Annotated[str, About(f"One of {', '.join(mapping.ACTIONS)}.")],
    coordinate: Point = (),
    text: Annotated[str | None, About("What to type, a key, or keys to hold in a click.")] = None,
    start_coordinate: Point = (),
    scroll_direction: Annotated[str | None, About("up, down, left or right.")] = None,
    scroll_amount: Annotated[int | None, About("Clicks of the wheel.")] = None,
    duration: Annotated[float | None, About("Seconds, for wait and hold_key.")] = None,
    region: Annotated[Sequence[int], About("x0, y0, x1, y1, for zoom.")] = (),
    repeat: Annotated[int, About("How many times to press the key.")] = 1,
    key: Annotated[str | None, About("Keys to hold in a click, as older tools give them.")] = None,
    page: OnPage = "last",
) -> Result:
    given = {"coordinate": coordinate, "start_coordinate": start_coordinate, "region": region}
    others = {"text": text, "key": key, "repeat": repeat, "duration": duration}
    wheel = {"scroll_direction": scroll_direction, "scroll_amount": scroll_amount}
    request = mapping.request(action, {**given, **others, **wheel})
    return pages.act(context, page, "browser.computer", **request)


def _target(written: str) -> int | list[int] | str:
    """An element's number, a point, or words to look for."""
    written = written.strip()
    if found := re.fullmatch(r"(?:ref[ _=:-]?)?\[?([0-9]{1,6})\]?", written):
        return int(found[1])
    if found := re.fullmatch(r"[(\[]?(-?[0-9]{1,6}) ?, ?(-?[0-9]{1,6})[)\]]?", written):
        return mapping.point([int(found[1]), int(found[2])])
    if not written:
        raise InputError("carl.usage.invalid", "The target is empty.", _TARGET)
    return written
