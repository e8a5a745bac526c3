"""Two sets of stored scores, paired by their rows' ids."""

from typing import Any

from carl.evals import conditions, paired
from carl.evals.judging import backing
from carl.evals.scorers import LOWER_IS_BETTER
from carl.evals.stored_scores import Side
from carl.runtime.operation import Context, Event
from carl_core.errors import InputError


def compare(
    before: Side,
    after: Side,
    context: Context,
    *,
    min_gain: float,
    margin: float | None,
    lower_is_better: bool,
    common: bool,
) -> dict[str, Any]:
    if before.scorer and after.scorer and before.scorer != after.scorer:
        raise InputError(
            "carl.eval.unpaired",
            f"{before.name} was scored by {before.scorer}, and {after.name} by {after.scorer}.",
            f"Score both in one way: `carl eval run {after.name} --like {before.name}`.",
        )
    if {before.is_loss, after.is_loss} == {True, False}:
        loss, other = (before, after) if before.is_loss else (after, before)
        raise InputError(
            "carl.eval.unpaired",
            f"The scores of {loss.name} are losses, and those of {other.name} are not.",
            "Score both with the same --scorer.",
        )
    _require_judged_alike(before, after, context)
    if any(after.tokens.get(name, count) != count for name, count in before.tokens.items()):
        raise InputError(
            "carl.eval.unpaired",
            f"{before.name} and {after.name} split the replies into different tokens, so their "
            "losses for each token can't be compared.",
            "Compare them by bits_per_character, or by a scorer of their text, such as exact.",
        )
    if before.labels and after.labels and before.labels != after.labels:
        raise InputError(
            "carl.eval.unpaired",
            f"{before.name} and {after.name} chose among different labels, so their log losses "
            "can't be compared.",
            f"Score both on the same rows: `carl eval run {after.name} --like {before.name}`.",
        )
    if len(limits := {before.max_new_tokens, after.max_new_tokens} - {None}) > 1:
        message = f"Replies were cut at different lengths: {' and '.join(map(str, limits))} tokens."
        context.emit(Event("warning", message, {"code": "carl.eval.cut_off"}))
    if unlike := conditions.unlike([before.made_with, after.made_with]):
        message = f"The two were not made alike: {unlike}. That may explain part of a difference."
        context.emit(Event("warning", message, {"code": "carl.eval.made_differently"}))
    ids = list(before.scores | after.scores)
    scores = [[side.scores.get(name) for name in ids] for side in (before, after)]
    pairs = paired.scored_by_both(*scores)
    # Rows seldom go missing at random, so leaving them out is the user's decision.
    if not pairs or (len(pairs) < len(ids) and not common):
        stray = next(name for name, *both in zip(ids, *scores, strict=True) if None in both)
        raise InputError(
            "carl.eval.unpaired",
            f"{len(ids) - len(pairs)} of {len(ids)} rows, such as '{stray}', don't have a score in "
            f"both {before.name} and {after.name}.",
            "Score both on the same rows, as `carl eval run MODEL --like RUN` does."
            + f" Or pass --common to compare the other {len(pairs)}." * bool(pairs),
        )
    scorer = before.scorer or after.scorer
    higher = not lower_is_better and scorer not in LOWER_IS_BETTER
    higher = higher and before.higher_is_better and after.higher_is_better
    kept = [name for name, *both in zip(ids, *scores, strict=True) if None not in both]
    sentinel = backing.compared(
        [*map(before.judged.get, kept)], [*map(after.judged.get, kept)], margin
    )
    return paired.describe(pairs, higher_is_better=higher, min_gain=min_gain, margin=margin) | {
        "scorer": scorer,
        "left_out": len(ids) - len(pairs),
        "names": [before.name, after.name],
        **({"sentinel": sentinel} if sentinel else {}),
    }


def _require_judged_alike(before: Side, after: Side, context: Context) -> None:
    if bool(before.judged) != bool(after.judged):
        plain, judged = sorted((before, after), key=lambda side: bool(side.judged))
        message = (
            f"Judges scored {judged.name}, and nothing says that the same scored {plain.name}."
        )
        context.emit(Event("warning", message, {"code": "carl.judge.unknown_panel"}))
    both = [(it, after.judged[id]) for id, it in before.judged.items() if id in after.judged]
    causes = {
        "panel": "were judged under different settings (judges, rubric, mode or sentinel)",
        "rulings": "were scored on different versions of a reviewed set",
    }
    for key, cause in causes.items():
        if any(theirs[key] != ours[key] for theirs, ours in both):
            raise InputError(
                "carl.eval.unpaired",
                f"{before.name} and {after.name} {cause}.",
                "Score both in one way, as `carl eval run MODEL --like RUN` does. Or pass --judge, "
                "to have their answers judged head to head.",
            )
