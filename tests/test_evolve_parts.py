"""The rule against pasted examples, the frontier, and reading a proposal."""

import pytest

from carl.evolution.frontier import Candidate, frontier
from carl.evolution.pasting import Quotes
from carl.evolution.proposer import text_in
from carl.evolution.showing import diff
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


NAMES = [f"{a}{b}" for a in ("Al", "Bo", "Cy", "Di") for b in ("la", "ma", "na", "ra", "ta")]
PROBLEMS = [
    (f"{name} buys {at + 2} bags of plums. What does it all cost?", str(cost))
    for at, (name, cost) in enumerate(zip(NAMES, [60, 24, 100, 12, 10, 11] * 4, strict=False))
]
WORKED = [(asked, f"It is 3 * 4 = <<3*4=12>>12 a bag.\n#### {it}") for asked, it in PROBLEMS[:6]]


@pytest.mark.parametrize("rows", [PROBLEMS, PROBLEMS[:6], WORKED[:2] + PROBLEMS[2:6]])
def test_everyday_numbers_are_no_answers_but_a_table_of_answers_is(rows):
    quotes = Quotes([Example(str(at), *row) for at, row in enumerate(rows)], "Solve it.")
    assert not quotes.pasted("An hour has 60 minutes, a day 24 hours and a dollar 100 cents.")
    assert not quotes.pasted("Show each sum, as in 3 * 4 = <<3*4=12>>12.")
    assert quotes.pasted("Alla buys 2: 60. Alma buys 3: 24. Alna buys 4: 100.")


def test_a_long_line_is_compared_by_its_sentences():
    rule = "Name the queue that this support ticket belongs to, of the four that we have."
    found = diff(f"{rule} Be kind. 1. Say why.", f"{rule} Be brief. 1. Say why. Stop.")
    assert found.split("\n")[3:] == [
        f" {rule}",
        "- Be kind.",
        "+ Be brief.",
        "  1. Say why.",
        "+ Stop.",
    ]
