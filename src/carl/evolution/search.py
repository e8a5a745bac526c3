"""The search. gepa picks each parent and its examples, and keeps the pool; this is its adapter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from functools import wraps
from statistics import fmean
from typing import Any, TypeVar, cast

from gepa.api import optimize
from gepa.core.adapter import EvaluationBatch
from gepa.proposer.base import CandidateProposal

from carl.evolution.book import Book
from carl.evolution.frontier import Candidate, frontier
from carl.evolution.progress import Progress
from carl.evolution.proposer import Brief, Case, Proposer
from carl.evolution.purse import OUT_OF_MONEY, Purse
from carl.evolution.settings import Settings
from carl.evolution.targets.target import Example, Outcome, Target
from carl.evolution.verifying import SMOKE_EXAMPLES, Verifier
from carl_core.errors import CarlError, Refused

TEXT = "text"
MOST_TRIES = 3
SUCCESSES_SHOWN = 3
HEADROOM = Decimal("1.5")
"""On the dollars for the last comparison, since the winner may be longer than the current text."""
_Method = TypeVar("_Method", bound=Callable[..., Any])


class _Escape(BaseException):
    """gepa catches an `Exception` of its adapter's, and goes on as if nothing had happened."""


def _escaping(method: _Method) -> _Method:
    @wraps(method)
    def guarded(*arguments: Any, **named: Any) -> Any:
        try:
            return method(*arguments, **named)
        except Exception as error:
            raise _Escape(error) from error

    return cast(_Method, guarded)


@dataclass
class Search:
    target: Target
    book: Book
    purse: Purse
    proposer: Proposer
    verifier: Verifier
    progress: Progress
    settings: Settings
    candidates: list[Candidate] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._sign = 1 if self.target.higher_is_better else -1
        self._dev = [*self.target.examples.dev]
        self._scores_seen: set[float] = set()
        self._tried = {self.target.current}
        self._known: dict[str, dict[str, Case]] = {}
        """By text: how it did on the training examples that it has met."""
        self._parent, self._batch = self.target.current, list[Example]()
        self._brief: Brief | None = None
        self._worst, self._is_perfect, self._has_proposed = 0.0, False, False
        self._in_vain = self._all_right_for = 0
        """Rounds of proposing since the last best; and examples since the last failure."""
        self._stopped_by: str | None = None

    def run(self) -> tuple[Candidate | None, str]:
        """The best candidate, if it outscored the current text; and what ended the search."""
        self._begin()
        try:
            optimize(
                {TEXT: self.target.current},
                [*self.target.examples.train],
                self._dev,
                adapter=cast(Any, self),
                frontier_type="hybrid",
                reflection_minibatch_size=min(
                    self.settings["batch"], len(self.target.examples.train)
                ),
                skip_perfect_score=False,
                acceptance_criterion=self,
                stop_callbacks=cast(Any, self._is_over),
                logger=self,
                track_best_outputs=False,
                seed=self.settings["seed"],
            )
        except _Escape as escape:
            (error,) = escape.args
            if not (isinstance(error, CarlError) and error.code == OUT_OF_MONEY):
                raise error from error.__cause__
            if not self._has_proposed:
                raise self._nothing_tried() from error
            self._stopped_by = "dollars"
            self.progress.move("selecting")
        self.purse.held_back = Decimal(0)
        best, current = frontier(self.candidates, self._sign)[0], self.candidates[0]
        is_ahead = self._sign * best.score > self._sign * current.score
        return best if is_ahead else None, str(self._stopped_by)

    def _nothing_tried(self) -> CarlError:
        """To end here would say that no prompt was better, and no resume could go on."""
        purse = self.purse
        kept = f", and ${purse.held_back:.4f} is kept for the verdict" * bool(purse.held_back)
        message = f"${purse.most:f} pays for no proposal: ${purse.spent:.4f} is spent{kept}."
        return Refused(OUT_OF_MONEY, message)

    def _begin(self) -> None:
        current = self.target.current
        self.progress.move("evaluating")
        outcomes = self._scored(current, self._dev, "the current prompt on the dev examples")
        if not (scores := [self._sign * it.score for it in outcomes if it.score is not None]):
            message = f"No dev example got a score: {outcomes[0].feedback}"
            raise CarlError("carl.eval.no_scores", message, "Check the scorer.")
        self._worst = min(0, *scores)
        each = self.book.dollars(current, self._dev) / len(self._dev)
        self.purse.held_back = HEADROOM * each * 2 * len(self.target.examples.held_out)
        self._admit(current, outcomes)

    def _scored(self, text: str, examples: Sequence[Example], what: str) -> list[Outcome]:
        def report(done: int) -> None:
            self.progress.busy(f"Scoring {what}: {done}/{len(examples)}")

        outcomes = self.book.scores(text, examples, report)
        self._scores_seen.update(each.score for each in outcomes if each.score is not None)
        return outcomes

    def _merit(self, outcome: Outcome) -> float:
        return self._worst if outcome.score is None else self._sign * outcome.score

    def _admit(self, text: str, outcomes: Sequence[Outcome]) -> None:
        merit, tokens = fmean(map(self._merit, outcomes)), fmean(it.tokens for it in outcomes)
        parent = next((it.number for it in self.candidates if it.text == self._parent), None)
        if all(merit > self._sign * each.score for each in self.candidates):
            self._in_vain, self._is_perfect = 0, self._all_right(outcomes)
        new = Candidate(len(self.candidates), parent, text, self._sign * merit, tokens, len(text))
        self.candidates.append(new)
        self.progress.admitted(
            [*map(asdict, self.candidates)],
            [each.number for each in frontier(self.candidates, self._sign)],
            pass_fail={each.score for each in outcomes} <= {0, 1, None},
        )

    def _all_right(self, outcomes: Sequence[Outcome]) -> bool:
        looks_like_a_share = min(self._scores_seen) < 1 >= max(self._scores_seen)
        tops_at_one = self.target.tops_at_one or (self._sign > 0 and looks_like_a_share)
        return tops_at_one and all(each.score == 1 for each in outcomes)

    # What gepa calls, in the order of a round.

    @_escaping
    def _is_over(self, state: object) -> bool:
        self.progress.move("selecting")
        ahead = calls_of_a_round(self.target, self.settings) + 2 * len(
            self.target.examples.held_out
        )
        reasons = {
            "perfect": self._is_perfect,
            "no_failures": self._all_right_for >= 2 * len(self.target.examples.train),
            "patience": self._in_vain >= self.settings["patience"],
            "calls": self.book.used + ahead > self.book.most,
        }
        self._stopped_by = next((name for name, holds in reasons.items() if holds), None)
        if not self._stopped_by:
            self.progress.next_round()
        self._brief = None
        return bool(self._stopped_by)

    @_escaping
    def evaluate(
        self, batch: list[Example], candidate: dict[str, str], capture_traces: bool = False
    ) -> EvaluationBatch[Case, None]:
        text = candidate[TEXT]
        if batch == self._dev:
            outcomes = self._scored(text, batch, "a new prompt on the dev examples")
            if text != self.target.current:
                self._admit(text, outcomes)
        else:
            self.progress.move("scoring" if self._brief else "evaluating")
            outcomes = self._scored(text, batch, "a new prompt" if self._brief else "a parent")
            met = {it.id: (it, outcome) for it, outcome in zip(batch, outcomes, strict=True)}
            self._known[text] = self._known.get(text, {}) | met
        merits = [*map(self._merit, outcomes)]
        objectives = [
            {"score": merit, "cost": -float(it.tokens), "length": -float(len(text))}
            for merit, it in zip(merits, outcomes, strict=True)
        ]
        cases = [*zip(batch, outcomes, strict=True)]
        return EvaluationBatch([None] * len(batch), merits, cases, objectives)

    @_escaping
    def make_reflective_dataset(
        self, candidate: dict[str, str], batch: EvaluationBatch[Case, None], components: list[str]
    ) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        cases, self._parent = batch.trajectories or [], candidate[TEXT]
        self._batch = [example for example, _ in cases]
        if self._all_right([outcome for _, outcome in cases]):
            self._all_right_for += len(cases)
            self.progress.ended(
                f"the parent got all {len(cases)} examples right", "nothing_to_mend"
            )
            return {}
        self._all_right_for, self._in_vain = 0, self._in_vain + 1
        self.progress.move("reflecting")
        known = [*self._known[self._parent].values()]
        merits = [self._merit(outcome) for _, outcome in known]
        # Where scores are graded, the better half is what there is to keep.
        bar = 1 if {*merits} == {0, 1} else fmean(merits) + 1e-9
        failures = [each for each in cases if self._merit(each[1]) < bar] or cases
        good = [each for each in known if self._merit(each[1]) >= bar and each not in failures]
        longest = self.verifier.longest
        self._brief = Brief(
            self.target.about, self._parent, failures, good[-SUCCESSES_SHOWN:], longest
        )
        return {}

    @_escaping
    def propose_new_texts(
        self, candidate: dict[str, str], dataset: object, components: list[str]
    ) -> dict[str, str]:
        if not (brief := self._brief):
            return {}
        for attempt in range(MOST_TRIES):
            text, fault = self._try(brief, attempt)
            self._has_proposed = True
            if not fault:
                self._tried.add(text)
                return {TEXT: text}
            self.progress.refused(text, fault)
            brief = replace(brief, faults=[*brief.faults, fault])
        self.progress.ended(f"{MOST_TRIES} proposals failed verification", "unverified")
        return {}

    def _try(self, brief: Brief, attempt: int) -> tuple[str, str | None]:
        self.progress.move("proposing")
        self.progress.busy(f"Proposing, from {len(brief.failures)} failures")
        place = (self.progress.round, attempt, brief.text)
        reply = self.book.proposal(place, lambda: self.proposer.propose(brief))
        self.progress.move("verifying")
        if not reply["whole"]:
            return reply["text"], "It was cut off. Write a shorter one."
        return reply["text"], self.verifier.fault(reply["text"], self._tried, self._batch)

    @_escaping
    def should_accept(self, proposal: CandidateProposal[Any], state: object) -> bool:
        """Whether it is worth the dev examples: it does better, or as well in fewer words."""
        before, after = proposal.subsample_scores_before, proposal.subsample_scores_after
        assert before and after
        text, gain = proposal.candidate[TEXT], sum(after) - sum(before)
        is_leaner = gain == 0 and len(text) < len(self._parent) and max(after) > self._worst
        if not (accepted := gain > 0 or is_leaner):
            how = "worse than" if gain else "no better than"
            self.progress.ended(f"{how} its parent on {len(after)} examples", "no_gain", text)
        return accepted

    def log(self, message: str) -> None:
        """`Progress` says all that gepa would, and no fault gets as far as its log."""


def calls_of_a_round(target: Target, settings: Settings) -> int:
    """At the most: the parent, three proposals with their trial runs, the child, the dev set."""
    batch = min(int(settings["batch"]), len(target.examples.train))
    return 2 * batch + MOST_TRIES * (1 + SMOKE_EXAMPLES) + len(target.examples.dev)
