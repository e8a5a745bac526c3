"""A run as one HTML page. It has no script, and its policy lets it load nothing."""

import base64
import hashlib
import json
from collections.abc import Iterable, Iterator
from importlib import resources
from itertools import islice
from typing import Any

from carl.evals.reporting import curves, verdict
from carl.evals.reporting.markup import Content, Html, counted, cut, facts, join, own, tag
from carl.evals.reporting.reading import Stored
from carl.evals.reporting.recipe import Recipe, leaves
from carl.evals.reporting.rows import RowSections
from carl.runtime.runs import now
from carl_core import __version__

MOST_KEYS = 400


def render(stored: Stored, limit: int) -> tuple[str, dict[str, int]]:
    """The page, and how many rows there are of each kind. `limit` is for each list of rows."""
    rows = RowSections(stored, limit)
    parts = {
        "curves": ("Curves", [*curves.section(stored)] if stored.history else []),
        "changes": ("Fixed and broken", [*rows.changes()]),
        "completions": ("Completions", [*rows.completions()]),
        "recipe": ("How it was made", [*_recipe(stored)]),
    }
    parts = {name: part for name, part in parts.items() if part[1]}
    links = (tag("a", title, href=f"#{name}") for name, (title, _) in parts.items())
    body = tag(
        "body",
        _header(stored),
        tag(
            "main",
            tag("section", verdict.section(stored), id="verdict"),
            tag("nav", links),
            (tag("section", tag("h2", it[0]), it[1], id=name) for name, it in parts.items()),
        ),
        tag("footer.note", f"Written by CARL {__version__} on {_moment(now())}."),
    )
    title = f"{cut(stored.record.get('name'), 100)} · CARL run {stored.run.id}"
    return f"<!doctype html>\n{tag('html', _head(title), body, lang='en')}\n", rows.counts()


def _head(title: str) -> Html:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return tag(
        "head",
        Html(
            '<meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<style>{style}</style>"
        ),
        tag("title", title),
    )


def _header(stored: Stored) -> Html:
    record = stored.record
    about = [Recipe(stored).shown(record.get("model")), record.get("method")]
    about += [counted(len(stored.history), "step")] * bool(stored.history)
    about += [_moment(record["created_at"]), f"run {stored.run.id}"]
    listed = [join(" · " * bool(at), own(each, 200)) for at, each in enumerate(filter(None, about))]
    return tag("header", tag("h1", own(record.get("name"), 200)), tag("p.note", listed))


def _moment(stamp: str) -> str:
    """Stamps are stored in UTC, and a reader elsewhere doesn't know the writer's zone."""
    return f"{stamp[:16].replace('T', ' ')} UTC"


def _recipe(stored: Stored) -> Iterator[Html]:
    recipe, record = Recipe(stored), stored.record
    listed: list[tuple[str, Content]] = [("Status", str(record["status"]).replace("_", " "))]
    if seconds := record.get("seconds"):
        listed += [("Time", f"{seconds:,.0f} s")]
    for name, rows in (stored.surface.get("data") or {}).items():
        path, count = own(recipe.shown(rows.get("path"))), counted(rows.get("rows") or 0, "row")
        dropped = f", {rows.get('dropped')} dropped" * bool(rows.get("dropped"))
        written = f", {rows.get('model_written')} model-written" * bool(rows.get("model_written"))
        listed += [(f"Data: {name}", (path, f", {count}{dropped}{written}"))]
    yield facts(listed)
    for title, values in (
        ("Config", recipe.config),
        ("Hashes of the data, code and model", recipe.inputs),
        ("Environment", recipe.environment),
    ):
        if values:
            yield tag("details", tag("summary", title), facts(_keys(recipe.shown(values))))


def _keys(values: dict[str, Any]) -> Iterable[tuple[str, Content]]:
    found = leaves(values)
    for key, value in islice(found, MOST_KEYS):
        written = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        yield cut(key, 200), own(written)
    if more := sum(1 for _ in found):
        yield "…", f"and {counted(more, 'more key')}"
