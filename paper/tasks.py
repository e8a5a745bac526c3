"""Two generated tasks. The word lists are model-written."""

import random
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

ANIMALS = (
    "cat dog horse cow pig sheep goat fox wolf bear lion tiger deer rabbit mouse rat frog snake "
    "duck goose owl eagle crow shark whale crab bee ant spider monkey camel turtle salmon moth "
    "elephant chicken dolphin squirrel lizard worm"
)
THINGS = (
    "chair table lamp door cup spoon knife book pen shoe hat coat car boat train bridge road "
    "stone river cloud tree rose grass apple bread rice salt drum flute clock phone rope brick "
    "wheel coin ring bed window garden forest"
)
Parts = dict[str, list[dict[str, str]]]


class Item(NamedTuple):
    prompt: str
    answer: str
    guess: str
    """Of the right form, but chosen at random: all that the warm start is taught."""


def digits(chance: random.Random) -> Item:
    given = chance.sample("0123456789", 5)
    return Item("".join(given), "".join(sorted(given)), "".join(chance.sample(given, 5)))


def animals(chance: random.Random) -> Item:
    wanted = chance.sample(ANIMALS.split(), 3)
    given = chance.sample(wanted + chance.sample(THINGS.split(), 4), 7)
    guessed = chance.sample(given, 3)
    answer, guess = ([word for word in given if word in some] for some in (wanted, guessed))
    return Item(" ".join(given), " ".join(answer), " ".join(guess))


TASKS: dict[str, Callable[[random.Random], Item]] = {"digits": digits, "animals": animals}
INSTRUCTIONS = {"digits": "Sort the digits.", "animals": "List the animals."}
SIZES = {"warm": 360, "train": 400, "test": 128, "pilot": 64}


def rows_of(task: str) -> Parts:
    return split(TASKS[task], task, SIZES)


def split(make: Callable[[random.Random], Item], seed: str, sizes: dict[str, int]) -> Parts:
    """No prompt is in two parts."""
    chance, items = random.Random(seed), dict[str, Item]()
    while len(items) < sum(sizes.values()):
        item = make(chance)
        items.setdefault(item.prompt, item)
    left = iter(items.values())
    return {
        part: [
            {"prompt": item.prompt, "answer": item.guess if part == "warm" else item.answer}
            for item in islice(left, size)
        ]
        for part, size in sizes.items()
    }
