"""What a dataset can be trained and measured with, by the rules that `carl train` applies."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice, permutations
from pathlib import Path
from statistics import fmean

from carl.data.checking import LEAST_KEPT
from carl.data.columns import parse_columns
from carl.data.dataset import load_dataset
from carl.data.readers import Files, Record
from carl.data.rows import BadRow, Row
from carl.data.sources import is_remote
from carl.data.splits import split_off
from carl.data.values import as_text
from carl.evals import measures
from carl.evals.environments.calculator import OPENER
from carl.evals.scorers import CALCULATOR, CHECKS, CODE, LIKELIHOODS, LOSS, PREFERENCE
from carl.train.schema import Data
from carl.train.sets import MOST_SPLIT_TEST

Test = Callable[[Row], object]


class Survey:
    def __init__(self, source: str, columns: str | None, poll: Callable[[], None]) -> None:
        self.dataset = load_dataset(source, parse_columns(columns or None), poll)
        self.rows = self.dataset.rows
        self.test_rows: list[Row] = []
        self._parts = [self.dataset.without_duplicates().rows]
        if len({row.prompt_key for row in self.rows}) > 1:
            fraction = Data.model_fields["eval_fraction"].default
            split = split_off(self.dataset, fraction, MOST_SPLIT_TEST)
            self._parts += [each.without_duplicates().rows for each in split]
            self.test_rows = self._parts[-1]
        self.suggested = measures.scorer_for(self.rows)
        self.are_documents = self.rows[0].text is not None
        self.checkable = cache(self._checkable)

    def enough(self, test: Test) -> bool:
        """Whether enough rows pass to train on, and to hold out."""
        return all(sum(map(bool, map(test, it))) > LEAST_KEPT * len(it) for it in self._parts)

    def fault(self, method: str) -> str | None:
        name = self.dataset.name
        if method == "sft" and not self.enough(lambda row: row.taught.teaches):
            return f"SFT needs replies to imitate, and {name} has too few"
        if method == "dpo" and not self.enough(lambda row: row.chosen):
            return f"DPO needs chosen and rejected replies, and {name} has too few"
        if method == "grpo" and self.are_documents:
            return f"GRPO needs prompts, and {name} has plain documents"
        return None

    def _checkable(self, scorer: str) -> bool:
        return self.enough(lambda row: _has_gold(row, scorer))

    def scorer(self, methods: list[str], reward: str | None) -> str:
        """For the held-out rows. A reward is used only if the rows have no short answers."""
        if self.suggested in CHECKS and self.checkable(self.suggested):
            return self.suggested
        if reward:
            return reward
        return PREFERENCE if "dpo" in methods else LOSS

    def rewards(self) -> list[str]:
        """Those worth offering. Nobody writes a paragraph word for word."""
        short = self.suggested not in (None, *LIKELIHOODS)
        names = [str(self.suggested), "exact", "contains"] if short else []
        golds = [row.gold for row in self.rows if row.gold is not None]
        names += ["json"] * all(gold.lstrip().startswith(("{", "[")) for gold in golds)
        shown = any(OPENER in turn["content"] for turn in self.rows[0].messages)
        names = [CODE, *[CALCULATOR] * shown, *names]
        return [name for name in dict.fromkeys(names) if self.checkable(name)]


_latest: dict[object, Survey] = {}


def surveyed(source: str, columns: str | None, poll: Callable[[], None]) -> Survey:
    """A file is read once, and not again at each question."""
    if is_remote(source) or not Path(source).is_file():
        return Survey(source, columns, poll)
    found = Path(source).stat()
    key = (source, columns, found.st_ino, found.st_size, found.st_ctime_ns)
    if key not in _latest:
        release()
        _latest[key] = Survey(source, columns, poll)
    return _latest[key]


def release() -> None:
    _latest.clear()


def _has_gold(row: Row, scorer: str) -> bool:
    try:
        measures.check_gold(row, scorer)
    except BadRow:
        return False
    return True


def column_guesses(source: str, prompt: str | None) -> Iterator[str]:
    """Values for --columns, the likeliest first: a long prompt, and an answer that is no id."""
    records = (each.value for each in Files(source) if isinstance(each, Record))
    opening = list(islice(records, 200))
    names = [name for name in dict.fromkeys(n for it in opening for n in it) if _is_plain(name)]
    texts = {name: [as_text(each.get(name)) or "" for each in opening] for name in names[:30]}
    length = {name: fmean(map(len, values)) for name, values in texts.items()}

    def unlikelihood(pair: tuple[str, str]) -> tuple[float, bool]:
        return -length[pair[0]], pair[1].lower() == "id" or pair[1].lower().endswith("_id")

    pairs = [pair for pair in permutations(texts, 2) if prompt in (None, pair[0])]
    yield from (f"prompt={a},answer={b}" for a, b in sorted(pairs, key=unlikelihood)[:6])
    if texts and not prompt:
        longest = max(length, key=length.__getitem__)
        yield from (f"prompt={longest}", f"text={longest}")


def _is_plain(name: str) -> bool:
    return bool(name.strip()) and "," not in name
