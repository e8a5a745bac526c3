"""One evolution, from its examples to its verdict. Started again, it goes on where it was."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import Any

from carl.evolution import record
from carl.evolution.book import OUT_OF_CALLS, Book
from carl.evolution.deploying import flow
from carl.evolution.progress import Progress
from carl.evolution.proposer import Proposer
from carl.evolution.purse import OUT_OF_MONEY, Purse
from carl.evolution.record import Evolution
from carl.evolution.search import Search, calls_of_a_round
from carl.evolution.settings import Settings, open_target, proposer_of
from carl.evolution.targets.target import Target
from carl.evolution.verifying import Verifier, usual_length
from carl.runtime.access.places import project_of
from carl.runtime.journal import Journal
from carl.runtime.operation import Context
from carl.runtime.runs import EVENTS, describe_process, now
from carl_core.comparison import MIN_ROWS
from carl_core.errors import CarlError, InputError, Interrupted, as_carl_error
from carl_core.files import remove_partial_writes, write_lines
from carl_core.hashing import hash_value

FOUND = ("awaiting_approval", "deploying")


def outline(context: Context, settings: Settings) -> dict[str, Any]:
    """For a dry run, which calls no model and keeps nothing."""
    with tempfile.TemporaryDirectory(prefix="carl-evolve-") as name:
        purse = Purse(Path(name), Decimal(settings["max_usd"]))
        with closing(open_target(context, settings, purse, Path(name))) as target:
            for code, message in target.cautions:
                context.warn_of(CarlError(code, message))
            return _planned(context, settings, target) | {"status": "dry_run"}


def start(context: Context, settings: Settings) -> Evolution:
    evolution = record.new()
    with evolution.held():
        purse = Purse(evolution.path, Decimal(settings["max_usd"]))
        with _opened(context, settings, purse, evolution) as target:
            evolution.begin(**_planned(context, settings, target), **_at_the_start(context))
            book = Book(evolution.path, target, purse, settings["max_calls"], context.poll)
            _work(context, settings, evolution, target, book, purse)
        _hand_on(context, settings, evolution)
    return evolution


def resume(context: Context, settings: Settings, evolution: Evolution) -> Evolution:
    with evolution.held():
        stored = evolution.read()
        if stored["state"] == "completed":
            raise InputError(
                "carl.run.finished",
                f"Evolution {evolution.id} has already finished.",
                f"See `carl evolve show {evolution.id}`, or start another.",
            )
        remove_partial_writes(evolution.path)
        record.reopened(evolution.path / EVENTS, dict)
        evolution.update(resumed_by=[*stored["resumed_by"], _who(context)])
        if stored["state"] in FOUND:
            evolution.update(settings=settings)
        else:
            purse = Purse(evolution.path, Decimal(settings["max_usd"]))
            with closing(open_target(context, settings, purse, evolution.path)) as target:
                book = Book(evolution.path, target, purse, settings["max_calls"], context.poll)
                _take_up(evolution, _planned(context, settings, target))
                _work(context, settings, evolution, target, book, purse)
        _hand_on(context, settings, evolution)
    return evolution


@contextmanager
def _opened(
    context: Context, settings: Settings, purse: Purse, evolution: Evolution
) -> Iterator[Target]:
    try:
        with closing(open_target(context, settings, purse, evolution.path)) as target:
            yield target
    finally:
        evolution.discard_unless_begun()


def _who(context: Context) -> dict[str, str | None]:
    return {"label": context.principal.label, "session": context.principal.session}


def _at_the_start(context: Context) -> dict[str, Any]:
    return {
        "method": record.METHOD,
        "state": "created",
        "started_by": _who(context),
        "resumed_by": [],
        "spent": {"calls": 0, "usd": "0"},
        "round": 0,
        "pass_fail": False,
        **{key: [] for key in ("rounds", "candidates", "frontier")},
        **dict.fromkeys(("stopped_by", "winner", "outcome")),
    }


def _planned(context: Context, settings: Settings, target: Target) -> dict[str, Any]:
    counts = {name: len(getattr(target.examples, name)) for name in ("train", "dev", "test")}
    if counts["test"] < MIN_ROWS or not (counts["train"] and counts["dev"]):
        found = "{train} to learn from, {dev} to rank by and {test} to test on".format(**counts)
        raise InputError(
            "carl.data.too_few_rows",
            f"There are too few examples: {found}. A verdict takes at least {MIN_ROWS}.",
            "Add rows, or name more test rows in data.eval.",
        )
    least = counts["dev"] + calls_of_a_round(target, settings) + 2 * len(target.examples.held_out)
    if settings["max_calls"] < least:
        raise InputError(
            "carl.usage.invalid",
            f"--max-calls is {settings['max_calls']}, and a round with a verdict takes {least}.",
            "Raise it, or lower --dev-rows or --test-rows.",
        )
    choice, described = proposer_of(context, settings), target.describe()
    return {
        "project": str(project_of(context)),
        "kind": target.kind,
        "target": target.key,
        "file": settings["config"],
        "name": described.get("name") or target.key,
        "described": described,
        "examples": counts,
        "examples_hash": hash_value(asdict(target.examples)),
        "current": target.current,
        "higher_is_better": target.higher_is_better,
        "proposer": {"provider": choice.provider, "model": choice.model},
        "budget": {
            "calls": settings["max_calls"],
            "usd": settings["max_usd"],
            "length": settings["max_length"] or usual_length(target.current),
        },
        "settings": settings,
    }


def _take_up(evolution: Evolution, planned: dict[str, Any]) -> None:
    stored = evolution.read()
    words = {"current": "prompt", "examples_hash": "dataset", "described": "model or scorer"}
    if changed := next((said for key, said in words.items() if stored[key] != planned[key]), None):
        raise InputError(
            "carl.evolve.changed",
            f"Evolution {evolution.id} began with another {changed}.",
            "Put it back as it was, or start a new evolution.",
        )
    evolution.update(
        **planned,
        status="running",
        state="scoring" if stored["stopped_by"] else "created",
        process=describe_process(os.getpid()),
        failure=None,
        finished_at=None,
    )


def _work(
    context: Context,
    settings: Settings,
    evolution: Evolution,
    target: Target,
    book: Book,
    purse: Purse,
) -> None:
    journal = Journal(evolution, context)
    progress = Progress(evolution, journal, book, purse)
    try:
        _caution(journal, target)
        # Once the test examples have been seen, no budget buys more searching.
        if not evolution.read()["stopped_by"]:
            proposer = Proposer(context, proposer_of(context, settings), purse)
            verifier = Verifier(target, book, evolution.read()["budget"]["length"])
            best, why = Search(target, book, purse, proposer, verifier, progress, settings).run()
            progress.move("scoring", stopped_by=why, winner=best and best.text)
        _conclude(evolution, target, book, progress)
        _caution(journal, target)
    except BaseException as cause:
        error = _note_failure(evolution, as_carl_error(cause), progress)
        if error is cause:
            raise
        raise error from cause


def _caution(journal: Journal, target: Target) -> None:
    for code, message in target.cautions:
        journal.warn(code, message)


def _conclude(evolution: Evolution, target: Target, book: Book, progress: Progress) -> None:
    done = {"status": "completed", "finished_at": now()}
    if not (winner := evolution.read()["winner"]):
        evolution.move("completed", outcome="no_candidate", **done)
        return
    test, scorings = target.examples.held_out, []
    for which, text in (("current", target.current), ("winner", winner)):

        def report(count: int, which: str = which) -> None:
            progress.busy(f"On the test examples, {which}: {count}/{len(test)}")

        scorings.append(outcomes := book.scores(text, test, report))
        paired = zip(test, outcomes, strict=True)
        lines = [{"id": it.id, "score": got.score, "completion": got.reply} for it, got in paired]
        tested = len(target.examples.test)
        for name, own in (("test", lines[:tested]), ("retain", lines[tested:])):
            if own:
                write_lines(evolution.path / f"{name}_{which}.jsonl", own)
    gate = target.judge(*scorings)
    done |= {"finished_at": now()}
    if gate["passed"] and gate["verdict"] == "better":
        evolution.move("awaiting_approval", gate=gate, spent=progress.spent(), **done)
    else:
        evolution.move("completed", gate=gate, spent=progress.spent(), outcome="not_better", **done)


def _note_failure(evolution: Evolution, error: CarlError, progress: Progress) -> CarlError:
    again = f"carl evolve run --resume {evolution.id}"
    more = {OUT_OF_MONEY: " --max-usd DOLLARS", OUT_OF_CALLS: " --max-calls N"}.get(error.code, "")
    kept = "" if more else error.hint or ""
    error.hint = f"{kept} Nothing is lost: `{again}{more}` goes on.".strip()
    ended = {"status": "interrupted"}
    ended = ended if isinstance(error, Interrupted) else {"status": "failed", "state": "failed"}
    evolution.update(**ended, failure=error.to_dict(), spent=progress.spent(), finished_at=now())
    error.context = {"run_id": evolution.id, "status": ended["status"]}
    return error


def _hand_on(context: Context, settings: Settings, evolution: Evolution) -> None:
    if evolution.read()["state"] in FOUND:
        flow.go_on(context, evolution, settings["canary"])
