"""`carl genome recall`, `rate` and `weights`."""

from carl.cli import wording
from carl.cli.views.genome import Shown, label
from carl.cli.views.parts import Arguments, Parts, View, columns, field, line, text
from carl.cli.wording import counted


def _recalled(found: Shown, arguments: Arguments) -> Parts:
    if found["replayed"]:
        task = found["task"] or "(a request to a server, whose text isn't kept)"
        yield field("Replay", line(f"of {wording.local_time(found['time'])}: {task}"))
    if not found["ranked"]:
        fits = f" fits {found['base']}" if found["base"] else " is in use"
        yield line(
            f"No {found['kind'] or 'artifact'}{fits}. `carl genome list` shows what there is."
        )
        return
    base = found["base"] or "any, since neither --base nor a carl.yaml names one"
    base = "any" if arguments.get("any_base") or (found["replayed"] and not found["base"]) else base
    yield field("Base", line(f"{base} ({found['fitting']:,} to choose from)"))
    yield from _table(found)
    if not found["suits"]:
        yield text("None of these is related to the task.", "yellow")
    if found["id"]:
        hint = f". To say how one did: carl genome rate NAME 0..1 --recall {found['id'][:8]}"
        yield field("Recall", found["id"], hint * found["suits"])


def _table(found: Shown) -> Parts:
    ranked, weights = found["ranked"], found["weights"]
    more = [key for key in ("kind", "base") if len({each[key] for each in ranked}) > 1]
    if not found["base"] and "base" not in more and ranked[0]["base"]:
        more.append("base")
    rows = [
        (
            *(each["name"], f"{each['score']:.3f}"),
            *(f"{each['factors'][name]:.2f}" for name in weights),
            *(each["place"], *(each[key] or "any" for key in more)),
            "" if each["related"] or each["place"] == "gone" else text("weak match", "dim"),
        )
        for each in ranked
    ]
    shares = [text(it, "dim") for it in ("(weight)", "", *(f"{w:.2f}" for w in weights.values()))]
    headings = ("name", "score", *weights, "lives", *more, "")
    yield from columns(headings, [*rows, [*shares, *[""] * (len(headings) - len(shares))]])


def _rated(found: Shown, arguments: Arguments) -> Parts:
    tally = found["outcomes"]
    yield field("Rated", f"{label(found)} {found['score']:g}")
    yield field("Outcomes", f"{tally['n']}, with a mean of {tally['mean']:.2f}")
    if found["tuned"]:
        yield text("It also tunes recall: see `carl genome weights`.")


def _weights(found: Shown, arguments: Arguments) -> Parts:
    rows = [(k, f"{w:.3f}", f"{found['start'][k]:.3f}") for k, w in found["weights"].items()]
    yield from columns(("factor", "weight", "start"), rows)
    count = found["outcomes"]
    yield text(
        f"Tuned by {counted(count, 'outcome')}."
        if count
        else "No outcome has tuned them yet. `carl genome rate --recall` gives one."
    )


VIEWS: dict[str, View] = {
    "genome.recall": _recalled,
    "genome.rate": _rated,
    "genome.weights": _weights,
}
