"""`carl code`: start, read, search, edit, write, test, diff, apply, list, discard."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from carl.agent.clipping import clip
from carl.agent.code import applying, changes, starting, store, tools
from carl.agent.code.changes import Changes
from carl.agent.code.store import Copy
from carl.agent.files import operations as files
from carl.agent.files.confinement import inside
from carl.agent.files.walking import some
from carl.runtime.access.places import project_of
from carl.runtime.operation import About, Context, Use, operation
from carl.runtime.sentinels.roles import matches
from carl_core.errors import InputError
from carl_core.files import locked

Result = dict[str, Any]
_WHICH = "A copy's id, a prefix or `last`. By default, the one you are working in."
Which = Annotated[str | None, About(_WHICH, metavar="ID")]
Named = Annotated[str | None, About(_WHICH, positional=True)]
File = Annotated[str, About("A file, by its path in the project.", positional=True)]
LONGEST_PREVIEW = 20_000


def _on_project(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    yield Use("read", project_of(context), screened=True)


def _to_start(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    yield from (*_on_project(context, given), Use("write"))


def _to_read(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    # First, so that nobody is asked to approve the reading of what isn't there.
    copy, name = store.find(context, given["copy"]), tools.name_of(context, given["path"])
    tools.must_be_readable(copy, name)
    yield Use("read", Path(copy.project, name), screened=True)


def _to_change(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    yield from (*_to_read(context, given), Use("write"))


@operation(_to_start)
def start(
    context: Context,
    fresh: Annotated[bool, About("Make a new copy, though you have one with changes.")] = False,
) -> Result:
    """The other code tools work there, and the project stays as it is. Called again, it goes on
    with the same copy."""
    copy, resumed, notes = starting.started(context, fresh=fresh)
    with tools.within(context, copy, copy.project) as (inner, path):
        listed = files.list_files.function(inner, path)
    lent = [name for name in copy.lent if not changes.is_withheld(context, copy, name)]
    notes += [f"Not copied, though the tests can read them: {some(lent, 8)}."] * bool(lent)
    return {
        "copy": copy.id,
        "resumed": resumed,
        "changed": [*_shown(context, copy, changes.of(copy))] if resumed else [],
        "copied": len(copy.originals),
        "notes": notes + [each for each in listed["notes"] if not each.startswith("Left out")],
        "files": [each["path"] for each in listed["files"]],
    } | _folder(context, copy)


def _folder(context: Context, copy: Copy) -> Result:
    """For the person's editor. No agent can go there."""
    return {} if context.principal.is_agent else {"folder": str(copy.files)}


@operation(_to_read)
def read(
    context: Context,
    path: Annotated[str, About("A file, or a folder to list.", positional=True)] = ".",
    start: Annotated[int, About("The first line, counted from 1.", metavar="N")] = 1,
    lines: Annotated[int, About("How many lines, at most.", metavar="N")] = 200,
    copy: Which = None,
) -> Result:
    """Given a folder, it lists the files there."""
    found = store.find(context, copy)
    with tools.within(context, found, path) as (inner, path):
        if inside(inner, path).is_dir():
            return {"copy": found.id, **files.list_files.function(inner, path)}
        return {"copy": found.id, **files.read.function(inner, path, start, lines)}


@operation(_to_read)
def search(
    context: Context,
    pattern: Annotated[str, About("Text to find. Lower case matches any case.", positional=True)],
    path: files.Within = ".",
    glob: files.Matching = None,
    regex: Annotated[bool, About("The pattern is a regular expression.")] = False,
    copy: Which = None,
) -> Result:
    found = store.find(context, copy)
    with tools.within(context, found, path) as (inner, path):
        return {"copy": found.id, **files.search.function(inner, pattern, path, glob, regex)}


@operation(_to_change)
def edit(
    context: Context,
    path: File,
    old: Annotated[str, About("The exact text, which must occur just once.", metavar="TEXT")],
    new: Annotated[str, About("What to put in its place.", metavar="TEXT")],
    copy: Which = None,
) -> Result:
    return tools.edited(context, store.folder_of(context, copy), path, old, new)


@operation(_to_change)
def write(
    context: Context,
    path: File,
    text: Annotated[str | None, About("All that it is to hold.", None, "TEXT", piped=True)] = None,
    delete: Annotated[bool, About("Delete the file instead.")] = False,
    copy: Which = None,
) -> Result:
    """It replaces a file that is there."""
    if bool(text) if delete else text is None:
        hint = "`text` is all that the file is to hold."
        raise InputError("carl.usage.invalid", "Give either `text` or `delete`.", hint)
    return tools.written(context, store.folder_of(context, copy), path, None if delete else text)


def _to_test(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    from carl.agent.code import trial

    return trial.effects(context, given)


@operation(_to_test, exit_code=lambda result: int(not result["passed"]), stops_safely=True)
def run_tests(
    context: Context,
    argv: Annotated[
        Sequence[str],
        About("A command, a word at a time. Leave out to run all tests.", None, "ARGV", True),
    ] = (),
    timeout: Annotated[float, About("End it after this long.", metavar="SECONDS")] = 600,
    read: Annotated[
        Sequence[str], About("Show the tests this outside path too.", metavar="PATH")
    ] = (),
    memory_mb: Annotated[int | None, About("Limit its memory.", metavar="N")] = None,
    copy: Which = None,
) -> Result:
    """They run in a sandbox with no network. Only a run of all the tests, after the last change,
    verifies the copy."""
    from carl.agent.code import trial, verdict

    given = {"argv": argv, "timeout": timeout, "read": read, "memory_mb": memory_mb}
    output, tested = trial.run(context, store.folder_of(context, copy), given)
    with store.held(tested.folder) as found:
        # Another run may have ended since, and this is to tell of its own.
        found.test = tested.test
        judged = verdict.of(found, changes.of(found))
    return {"copy": found.id, **judged.pop("tests"), **judged, "output": output}


def _shown(context: Context, copy: Copy, now: Changes) -> dict[str, str]:
    return {n: kind for n, kind in now.kinds.items() if not changes.is_withheld(context, copy, n)}


def _as_files(kinds: dict[str, str]) -> list[dict[str, str]]:
    return [{"path": name, "change": kind} for name, kind in kinds.items()]


@operation(_on_project)
def diff(
    context: Context,
    copy: Named = None,
    path: Annotated[str | None, About("Show only this file or folder.", metavar="PATH")] = None,
) -> Result:
    """`verified` is true only if something changed, all the tests passed on the files as they are
    now, and no test was weakened. If not, `trips` says why."""
    from carl.agent.code import verdict

    only = tools.name_of(context, path) if path else "."
    with store.held(store.folder_of(context, copy)) as found:
        now = changes.of(found)
        judged, kinds = verdict.of(found, now), _shown(context, found, now)
        wanted = {n: kind for n, kind in kinds.items() if only in (".", n) or matches(n, [only])}
        text, notes = changes.unified(found, wanted)
    if kinds and not wanted:
        notes.append(f"None of the changes is in {only}.")
    if hidden := len(now.kinds) - len(kinds):
        notes.append(f"Changed files that the policy withholds: {hidden}.")
    judged["notes"] += notes
    state = {"digest": now.digest, "applied": bool(found.applied)}
    return {"copy": found.id, **judged, **state, "files": _as_files(kinds), "diff": text}


def _to_apply(context: Context, given: Mapping[str, Any]) -> Iterator[Use]:
    yield from _on_project(context, given)
    if (copy := store.find(context, given["copy"])).applied:
        return
    now = applying.checked(copy, given["digest"], is_agent=context.principal.is_agent)
    paths = [Path(copy.project, name) for name in now.kinds]
    # Nobody is asked to approve what would only be refused.
    applying.moves(copy, now)
    yield from (Use("read", path, screened=True) for path in paths)
    yield from (Use("write", path) for path in paths)


def _preview(context: Context, given: Mapping[str, Any], allowed: Callable[[Use], bool]) -> str:
    from carl.agent.code import verdict

    with store.held(store.folder_of(context, given["copy"])) as copy:
        now = changes.of(copy)
        trips = verdict.of(copy, now)["trips"]
        readable = (n for n in now.kinds if allowed(Use("read", Path(copy.project, n))))
        text, notes = changes.unified(copy, {name: now.kinds[name] for name in readable})
    state = f"NOT verified: {trips[0]['found']}" if trips else "verified"
    shown = clip(text, LONGEST_PREVIEW, f"; `carl code diff {copy.id}` shows it all")
    return "\n".join([f"Copy {copy.id} is {state}.", *notes, shown])


@operation(_to_apply, preview=_preview)
def apply(
    context: Context,
    copy: Named = None,
    digest: Annotated[
        str | None, About("Only if it is still as `code diff` showed it.", metavar="DIGEST")
    ] = None,
) -> Result:
    """This changes the project itself. An agent gives the diff's digest, and needs approval."""
    from carl.agent.code import verdict

    with store.held(store.folder_of(context, copy)) as found, locked(Path(found.project)):
        if already := found.applied:
            return {"copy": found.id, "already": True, **already}
        now = applying.checked(found, digest, is_agent=context.principal.is_agent)
        verified = verdict.of(found, now)["verified"]
        merged = applying.apply(context, found, now)
        done = {"files": _as_files(now.kinds), "merged": merged, "verified": verified}
        found.applied = done | {"applied_at": time.time()}
        found.save()
        return {"copy": found.id, "already": False, **found.applied}


@operation({"read"})
def list_copies(context: Context) -> list[Result]:
    return [
        {
            "copy": copy.id,
            "session": copy.session,
            "actor": copy.actor,
            "created_at": copy.created_at,
            "changed": len(changes.of(copy).kinds),
            "applied": bool(copy.applied),
        }
        | _folder(context, copy)
        for copy in store.visible(context)
    ]


@operation({"write"})
def discard(
    context: Context,
    copy: Annotated[str, About("A copy's id, a prefix or `last`.", positional=True)],
) -> Result:
    """Its changes are lost, unless it has been applied."""
    if not copy:
        raise InputError("carl.usage.invalid", "Name the copy.", "`code list` shows them.")
    return {"copy": store.discard(context, copy)}
