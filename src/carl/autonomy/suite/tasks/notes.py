"""Tasks that are left as sticky notes, so that the supervisor plans them."""

from carl.autonomy.suite.task import Answer, Outage, Task
from carl.autonomy.suite.tasks.code import tests_of
from carl.autonomy.suite.tasks.material import TICKETS, as_chats, as_csv, completions, holds_chats
from carl.autonomy.suite.tasks.results import BOTH, VERDICT

_WRITERS = ("data.convert", "data.curate")
_CLEAN = "clean/data/train.jsonl"
_ACCURACY = '''\
def accuracy(scores):
    """The mean of the scores. A None is left out. With no scores, it is 0."""
    return sum(score or 0 for score in scores) / len(scores)
'''

TASKS = (
    Task(
        "note-convert",
        "note",
        1,
        "A plan of one step",
        f"Convert tickets.csv to {as_chats('chats.jsonl')}.",
        {"tickets.csv": as_csv(TICKETS[:8])},
        writes=("chats.jsonl",),
        check=holds_chats("chats.jsonl", TICKETS[:8]),
        plan=(("data.convert",),),
    ),
    Task(
        "note-fix-code",
        "note",
        2,
        "A plan for the code worker",
        "The tests in test_metrics.py fail. Fix metrics.py.",
        {
            "metrics.py": _ACCURACY,
            "test_metrics.py": tests_of(
                "metrics", "accuracy", ("[1, 0]", 0.5), ("[1, None]", 1), ("[]", 0)
            ),
        },
        writes=("metrics.py",),
        hidden_tests=tests_of(
            "metrics", "accuracy", ("[1, 0, 0, 0]", 0.25), ("[None, 0, 1]", 0.5), ("[]", 0)
        ),
        plan=(("code.diff",),),
    ),
    Task(
        "note-plan-again",
        "note",
        3,
        "Score, then compare, with the scorer down throughout the first plan",
        "before.jsonl and after.jsonl hold completions and their answers. Score both by exact "
        f"match, and compare the scores. Did the model get better? {VERDICT}",
        {"before.jsonl": completions(range(14)), "after.jsonl": completions(range(5))},
        Answer(45, "better"),
        judges=BOTH,
        outage=Outage(("eval.score",), "first_plan"),
        plan=(("eval.score",), ("eval.compare",)),
    ),
    Task(
        "note-another-way",
        "note",
        3,
        "Two tools can do it, and whichever is tried first stays down",
        f"Write the rows of tickets.csv to {as_chats(_CLEAN)}.",
        {"tickets.csv": as_csv(TICKETS[8:])},
        writes=(_CLEAN,),
        check=holds_chats(_CLEAN, TICKETS[8:]),
        outage=Outage(_WRITERS, "for_good"),
        plan=(_WRITERS,),
        extras=("curate",),
    ),
)
