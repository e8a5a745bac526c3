from dataclasses import replace
from fractions import Fraction

import pytest

from carl.data.rows import Row
from carl.evals.evaluate import Result
from carl.evals.gate import Rules, judge
from carl.evals.numbers import final_number
from carl.evals.scorers import Attempt
from carl.evals.user_scorer import load_scorer

PROMPT = [{"role": "user", "content": "Q"}]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1,000", 1000),
        ("$18.00", 18),
        ("1/2", Fraction(1, 2)),
        ("1e3", 1000),
        ("It loses -$5.", -5),
        ("Between 3-4", 4),
        ("\\boxed{18} in 2 days", 18),
        ("\\boxed{\\frac{3}{4}}", Fraction(3, 4)),
        ("6 * 3 = 18\n#### 18\nQuestion 2", 18),
        ("The answer is 3 + 4 = 7. That took 2 steps.", 7),
        ("She has 3 boxes, so 72 clips in all.", 72),
        ("**Answer:**\n1. First add 2 and 3\n2. Get 5", 5),
        ("Answer:\n18 eggs in 2 days", 18),
        ("#### 1. Setup\nSo it is 9", 9),
        ("So the answer is 3 x 4, which is 12", 12),
        ("\\boxed{\\text{18}} after 3 steps", 18),
        ("\\boxed{2\\sqrt{3}}", None),
        ("\\boxed{2^{10}}", 1024),
        ("2 1/2 cups", Fraction(5, 2)),
        ("It will take her 120/24 = 5 hours to read 120 pages.", 5),
        ("3 x 4 = 12, so he has 9 left. Well done!", 9),
        ("He rides 6 miles on the 13th day.", 6),
        ("She earns $18 (9 eggs x $2).", 18),
        ("That is **42** apples in 3 boxes", 42),
        ("Answer: Janet has 16 eggs. She eats 3. So she makes 18 dollars.", 18),
        ("Answer:\nShe sells 16 - 3 - 4 = 9 eggs.\nShe makes 9 * 2 = $18.", 18),
        ("To find the answer: first add 3 and 4 to get 7. Then double it to get 14.", 14),
        ("**Answer:** $18\n\nShe sells 9 eggs at $2.", 18),
        ("Answer: She makes 18 dollars in 2 days.", 18),
        ("The answer is 3 / 4", Fraction(3, 4)),
        ("The answer is 1 Million", 10**6),
        ("The answer is minus five", -5),
        ("The answer is negative 5", -5),
        ("At 12:30", None),
        ("<answer>42</answer> after 3 tries", 42),
        ("The answer is not 5, it is 7", 7),
        ("The area is 24 cm^2", 24),
        ("\\boxed{18 \\text{ cm}^2}", 18),
        ("\\boxed{-\\frac12}", Fraction(-1, 2)),
        ("\\boxed{1\\,000}", 1000),
        ("\\boxed{1.5 \\times 10^{3}}", 1500),
        ("About $1.5 million", 1_500_000),
        ("1,00,000 rupees", 100_000),
        ("Of 3 boxes, the answer is two hundred and forty-one.", 241),
        ("She has eighteen apples.", 18),
        ("No one knows", None),
        ("1" + ",11" * 20_000, 11),
        ("no digits", None),
        ("1/0", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_number(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize(
    ("name", "text", "gold", "value", "status"),
    [
        ("exact", " Billing.\n", "billing", 1, "scored"),
        ("exact", "not billing", "billing", 0, "scored"),
        ("exact", "billing", None, None, "error"),
        ("contains", "It is Billing, I think", "billing", 1, "scored"),
        ("contains", "I know", "no", 0, "scored"),
        ("contains", "It costs 4.5", "4", 0, "scored"),
        ("numeric", "So 1,000.0", "#### 1000", 1, "scored"),
        ("numeric", "100", "1000", 0, "scored"),
        ("numeric", "who knows", "4", 0, "unparsed"),
        ("numeric", "4", "many", None, "error"),
        ("contains", "It is -5, or 1/5", "5", 0, "scored"),
        ("contains", "答案是北京。", "北京", 1, "scored"),
        ("numeric", "x^2 + 1", "y+1", None, "error"),
        ("numeric", "<think>The answer is 5? No.</think> It makes 7.", "7", 1, "scored"),
        ("json", '<think>{</think>```JSON\n{"a": 1}\n```', '{"a": 1}', 1, "scored"),
        ("json", '{"a": "```b```"}', '{"a": "```b```"}', 1, "scored"),
        ("regex", "ab12", r"^\w+\d$", 1, "scored"),
        ("regex", "a", "(", None, "error"),
        ("json", '```json\n{"b": 1.0, "a": []}\n```', '{"a": [], "b": 1}', 1, "scored"),
        ("json", '{"a": true}', '{"a": 1}', 0, "scored"),
        ("json", "{", "{}", 0, "unparsed"),
    ],
)
def test_built_in_scorers(name, text, gold, value, status):
    (score,) = load_scorer(name)([Attempt(Row(1, PROMPT, answer=gold), text)])
    assert (score.value, score.status) == (value, status)


def test_regex_with_a_pattern_scores_what_it_captures():
    attempts = [Attempt(Row(1, PROMPT, answer="b"), text) for text in ("<a>B</a>", "<a>c</a>", "b")]
    scores = load_scorer("regex", "<a>(.*)</a>")(attempts)
    assert [(s.value, s.status) for s in scores] == [(1, "scored"), (0, "scored"), (0, "unparsed")]


@pytest.mark.parametrize(
    ("source", "conversational", "value", "status"),
    [
        (
            "def f(prompts, completions, level, **_): return [len(prompts[0]) + level[0]]",
            0,
            8,
            "scored",
        ),
        ("def f(completions): return [completions[0][0]['content'] == 'hi']", 1, 1, "scored"),
        ("async def f(completion_ids, answer): return [sum(completion_ids[0])]", 0, 3, "scored"),
        ("def f(completion, answer): return completion == answer", 1, 1, "scored"),
        ("def f(completions): return [None]", 0, None, "missing"),
        ("def f(completions): return [float('nan')]", 0, None, "missing"),
        ("def f(completions): return 1.0", 0, None, "error"),
        ("def f(completions): return [1, 2]", 0, None, "error"),
        ("def f(completions): return [1 / 0]", 0, None, "error"),
    ],
)
def test_users_functions(scratch, source, conversational, value, status):
    (scratch / "r.py").write_text(source)
    row = Row(1, PROMPT, answer="hi", columns={"level": 7}, conversational=conversational)
    (score,) = load_scorer(f"{scratch}/r.py:f")([Attempt(row, "hi", [1, 2])])
    assert (score.value, score.status) == (value, status)


GOLD = ["a", "b", "c", "d"] * 10
RAMBLING = [f"well {n}" for n in range(40)]


def results(said, gold=GOLD, **changes):
    return [
        replace(
            Result("", 1, float(text == answer), "scored", None, answer, text, True, 0.9, 0.5),
            **changes,
        )
        for text, answer in zip(said, gold, strict=True)
    ]


@pytest.mark.parametrize(
    ("before", "after", "gate", "passed", "fails_run", "reason"),
    [
        (RAMBLING, results(GOLD), "metric", True, False, ""),
        (RAMBLING, results(RAMBLING), "metric", False, True, "not shown"),
        (RAMBLING, results(RAMBLING), None, False, False, "not shown"),
        (GOLD, results(RAMBLING), None, False, True, "worse"),
        (GOLD, results(RAMBLING), "none", False, False, "worse"),
        (RAMBLING, results(["a"] * 40), "metric", False, True, "collapsed"),
        (RAMBLING, results(["a"] * 40), None, False, True, "collapsed"),
        (["x"] * 40, results(["x"] * 40), None, False, False, "as uniform before"),
        (RAMBLING, results(GOLD[:12] + GOLD[11:39]), "metric", False, True, "commonest answer"),
        (RAMBLING, results(GOLD[:16] + GOLD[15:39]), "metric", True, False, ""),
        (RAMBLING, results(GOLD, phi=0.18), "metric", False, True, "phi"),
        (RAMBLING, results(GOLD, discontinuity=0.25), "metric", True, False, ""),
        (
            RAMBLING,
            results(GOLD, discontinuity=0.25),
            "crystallization",
            False,
            True,
            "before training: 0.50",
        ),
        (RAMBLING, results(GOLD, score=None), None, False, True, "40 of 40 rows have no score"),
    ],
)
def test_the_gate(before, after, gate, passed, fails_run, reason):
    found = judge(results(before), after, Rules(gate))
    assert (found["passed"], found["fails_run"]) == (passed, fails_run)
    assert reason in " ".join(found["reasons"])


def test_one_answer_is_no_collapse_where_it_is_the_right_one():
    gold = ["a"] * 40
    assert judge(results(RAMBLING, gold), results(gold, gold), Rules("metric"))["passed"]


def test_a_certain_but_negligible_fall_in_loss_does_not_pass():
    before, after = (results(RAMBLING, score=loss) for loss in (2.0, 1.99999))
    found = judge(before, after, Rules("metric", higher_is_better=False))
    assert (found["verdict"], found["passed"]) == ("better", False)
