"""The rule against pasted examples, the frontier, and reading a proposal."""

import pytest

from carl.evolution.frontier import Candidate, frontier
from carl.evolution.pasting import Quotes
from carl.evolution.proposer import text_in
from carl.evolution.targets.target import Example

TICKETS = [
    (f"Please route this ticket to the right team: {text}", queue)
    for queue, texts in {
        "billing": ["I was charged twice for the blue kettle last week", "Refund me", "A fee?"],
        "shipping": ["My parcel has sat in Leeds since the ninth of May", "No box", "It is late"],
    }.items()
    for text in texts
]
SUMS = [(f"What is {a} x {b}?", str(a * b)) for a, b in [(6, 7), (8, 9), (5, 11), (1, 2), (1, 3)]]
WORDS = [("cat", "chat"), ("dog", "chien"), ("bird", "oiseau"), ("猫はどこにいますか", "庭")]


@pytest.mark.parametrize(
    ("rows", "text", "is_pasted"),
    [
        (
            TICKETS,
            "Answer billing or shipping. Refunds and being charged twice are billing.",
            False,
        ),
        (TICKETS, "Each says 'Please route this ticket to the right team'.", False),
        (TICKETS, "E.g. i was CHARGED twice,  for the blue kettle => billing", True),
        (SUMS, "1. Multiply. 2. Check. 3. Answer. What is 4 x 4? 16", False),
        (SUMS, "what is 6 x 7 -> forty-two", True),
        (SUMS, "It is usually 42, 72 or 55.", True),
        (SUMS, "Use under 42 words.", False),
        (WORDS, "Translate an animal, such as a cat, into French.", False),
        (WORDS, "dog = chien", True),
        (WORDS, "例:猫はどこにいますか", True),
    ],
)
def test_pasted_examples_are_found_and_rules_are_not(rows, text, is_pasted):
    examples = [Example(str(at), *row) for at, row in enumerate(rows)]
    assert bool(Quotes(examples, "Do the task.").pasted(text)) == is_pasted
    assert not Quotes(examples, text).pasted(f"{text}\nBe brief.")


def test_the_frontier_holds_what_nothing_beats_in_all_three():
    points = [(0.5, 50, 100), (0.9, 90, 300), (0.9, 80, 400), (0.5, 60, 100), (0.1, 50, 99)]
    pool = [Candidate(at, None, str(at), *point) for at, point in enumerate(points)]
    assert [each.number for each in frontier(pool, 1)] == [2, 1, 0, 4]
    assert [each.number for each in frontier(pool, -1)] == [4]


@pytest.mark.parametrize(
    "reply",
    [
        "I'll use <prompt> tags.\n<prompt>\nBe brief.\n</prompt>\nThat should help.",
        "<prompt>Be brief.",
        "```text\r\nBe brief.\r\n```",
        " Be brief.\n",
    ],
)
def test_a_proposal_is_read_out_of_its_reply(reply):
    assert text_in(reply) == "Be brief."
