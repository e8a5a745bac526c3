"""The report's rows: those that training fixed and broke, and then other replies."""

from collections.abc import Iterator
from typing import Any

from carl.evals.reporting import replies
from carl.evals.reporting.choosing import Group, Rows
from carl.evals.reporting.markup import Content, Html, counted, own, tag
from carl.evals.reporting.reading import Line, Stored, number
from carl.evals.scorers import LIKELIHOODS, LOWER_IS_BETTER
from carl.runtime.runs import BASELINE, CANDIDATE, RETAIN_BASELINE, RETAIN_CANDIDATE

TRIAL = "This score is of likelihoods. A few rows also have a short reply, which is not scored."
PHI = "Phi is how sure the model was of each token, from 0 to 1. It is not whether it was right."


class RowSections:
    """Call `changes` before `completions`, which shows no row a second time."""

    def __init__(self, stored: Stored, limit: int) -> None:
        self._stored, self._limit, folder = stored, limit, stored.run.path
        result = stored.record.get("gate") or stored.record.get("evaluation") or {}
        scorer = (stored.config.get("eval") or {}).get("scorer")
        higher = result.get("higher_is_better", scorer not in LOWER_IS_BETTER)
        self._untrained = not (folder / CANDIDATE).exists()
        files = (
            (None, folder / BASELINE)
            if self._untrained
            else (folder / BASELINE, folder / CANDIDATE)
        )
        self._rows = Rows(*files, higher_is_better=higher)
        self._introduced, self._scores_replies = False, scorer not in LIKELIHOODS

    def counts(self) -> dict[str, int]:
        rows = self._rows
        return {
            "total": len(rows),
            "fixed": sum(gain > 0 for gain in rows.gains.values()),
            "broken": sum(gain < 0 for gain in rows.gains.values()),
            "shown": rows.shown,
        }

    def changes(self) -> Iterator[Html]:
        rows, counts = self._rows, self.counts()
        if not rows.gains:
            return
        good, bad = ("fixed", "broken") if rows.pass_fail else ("improved", "worsened")
        tally = {good: counts["fixed"], bad: counts["broken"]}
        tally["unchanged"] = len(rows.gains) - sum(tally.values())
        if unscored := len(rows) - len(rows.gains):
            tally["without both scores"] = unscored
        yield tag(
            "p.tally", (tag("span", tag("b", f"{n:,}"), f" {it} ") for it, n in tally.items())
        )
        # The bad news first: it is the shorter list, and the one that gets missed.
        yield from self._moved(bad.capitalize(), rows, -1)
        if retain := (self._stored.record.get("gate") or {}).get("retain"):
            files = (self._stored.run.path / name for name in (RETAIN_BASELINE, RETAIN_CANDIDATE))
            kept = Rows(*files, higher_is_better=retain["higher_is_better"])
            title = f"{'Broken' if kept.pass_fail else 'Worsened'} among the retain rows"
            yield from self._moved(title, kept, -1)
        yield from self._moved(good.capitalize(), rows, 1)

    def completions(self) -> Iterator[Html]:
        rows, half = self._rows, (self._limit + 1) // 2
        if not len(rows):
            return
        if self._untrained:
            yield tag("p", "Only the starting model has been scored, so these replies are its own.")
        right, wrong = rows.mean_phi(1), rows.mean_phi(0)
        if rows.pass_fail and right is not None and wrong is not None:
            yield tag(
                "p", f"Mean phi is {right:.2f} on right replies, and {wrong:.2f} on wrong ones."
            )
        yield from self._group("With no score", rows.unscored(half), rows, "a sample of")
        if rows.pass_fail:
            title = "Still wrong" if rows.gains else "Wrong"
            yield from self._group(title, rows.worst(self._limit), rows, "a sample of")
        else:
            yield from self._group("Worst scores", rows.worst(half), rows, "the worst", rest=True)
        yield from self._group("Least sure", rows.least_sure(half), rows, "the lowest", rest=True)
        left = len(rows) - rows.shown
        yield tag(
            "p.note",
            f"This page shows {rows.shown:,} of {counted(len(rows), 'held-out row')}.",
            f" The other {left:,} are in the run's folder." * bool(left),
        )

    def _moved(self, title: str, rows: Rows, sign: int) -> Iterator[Html]:
        which = "a sample of" if rows.pass_fail else "the largest"
        yield from self._group(title, rows.moved(sign, self._limit), rows, which)

    def _group(
        self, title: str, group: Group, rows: Rows, which: str, *, rest: bool = False
    ) -> Iterator[Html]:
        if not group.rows:
            return
        if not self._introduced:
            self._introduced = True
            yield from _introduction(group)
            if not self._scores_replies:
                yield tag("p.note", TRIAL)
        of = counted(group.total, "other completion" if rest else "row")
        some = f"{which} {len(group.rows)} of " * (len(group.rows) < group.total)
        yield tag("h3", title, " ", tag("span.note", some + of))
        alone = "Before" if self._untrained else "Reply"
        yield from (_row(*lines, alone, pass_fail=rows.pass_fail) for lines in group.rows)


def _introduction(first: Group) -> Iterator[Html]:
    older = "pieces" not in first.rows[0][1]
    fallback = " This run didn't record each token's phi, so a reply has the colour of its mean."
    yield tag("p.note", PHI, fallback * older)
    yield replies.legend(each_token=not older)


def _row(before: Line | None, after: Line, alone: str, *, pass_fail: bool) -> Html:
    place = f"line {after['line']}" if after.get("line") else f"row {after['id']}"
    about: list[Content] = [own(place, 60)]
    if after.get("answer") is not None:
        about += [" · expected ", tag("span.answer", own(after["answer"], 400))]
    sides = [("Before", before), ("After", after)] if before else [(alone, after)]
    return tag(
        "article",
        tag("p.prompt", own(after["prompt"]), dir="auto") if after.get("prompt") else None,
        tag("p.note", about),
        tag("div.sides", (_side(name, line, pass_fail) for name, line in sides)),
    )


def _side(name: str, line: dict[str, Any], pass_fail: bool) -> Html:
    score, phi = number(line.get("score")), number(line.get("phi"))
    if score is None:
        outcome = tag("b", "no score")
    elif pass_fail:
        outcome = tag("b.right", "✓ right") if score else tag("b.wrong", "✗ wrong")
    else:
        outcome = tag("b", f"{score:z.4g}")
    remarks = [f"phi {phi:.2f}"] if phi is not None else []
    remarks += ["no answer found"] * (line.get("status") == "unparsed")
    remarks += ["cut off"] * (line.get("stopped") is False)
    said = tag("p.note", f"{name}: ", outcome, (f" · {each}" for each in remarks))
    return tag("div", said, replies.reply(line))
