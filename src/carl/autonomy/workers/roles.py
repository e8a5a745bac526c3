"""What each worker may call, and what it is told of its craft."""

from dataclasses import dataclass

from carl.agent.catalogue import READ_ONLY, SKILL_TOOLS

CONDUCT = """\
You work for CARL, a workbench for post-training language models, on a note that a person left. \
Nobody is watching, and what you write is read later. Paths are relative to the project."""
_SWEEPING = tuple(f"research.sweep.{each}" for each in ("create", "add", "execute", "decide"))
LOOKING = (
    *(name for name in READ_ONLY if name != "run.wait"),
    *("queue.proposals", "research.sweep.list", "research.sweep.next"),
)


@dataclass(frozen=True)
class Role:
    name: str
    job: str
    """For the planner."""
    method: str
    """For the worker."""
    first: tuple[str, ...] = ()
    """Its own tools. The first is its milestone's check, unless the plan names others."""
    more: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """Of its method, among the prompts that can be evolved."""
        return f"worker.{self.name}"

    @property
    def operations(self) -> list[str]:
        return [*dict.fromkeys([*self.first, *self.more, *LOOKING])]


READER = Role(
    "reader",
    "",
    "You think for the supervisor, and your tools only read. Workers do the work.",
)
DATA = Role(
    "data",
    "checks, converts and curates datasets, and writes new rows aimed at a run's dev-set failures "
    "(a run has dev rows only if it sets training.eval_every or data.dev)",
    """\
Leave the person's files as they are, and write to new ones. To curate, have data_curate write a \
recipe with `init`, adjust it with file_edit, and run it. To write rows, call eval_failures, \
choose the largest clusters, and give data_augment varied new rows with right answers. Report the \
`config` and `settings` that it returns, for whoever trains.""",
    ("data.check", "data.curate", "eval.failures", "data.augment"),
    ("data.convert", "file.edit"),
)
EVAL = Role(
    "eval",
    "scores and compares models and runs, and explains their failures",
    """\
Compare with eval_compare, never by eye. Two single runs also differ by their seeds' luck, so only \
a sweep shows which change did it. eval_failures clusters a run's mistakes on its dev rows: \
say what each large cluster has in common. If that points to a change of config, leave it with \
queue_propose.""",
    ("eval.run", "eval.compare", "eval.failures"),
    (
        *("infer", "observe", "run.diff", "run.report"),
        *("research.audit", "research.sweep.audit", "queue.propose"),
    ),
)
TRAIN = Role(
    "train",
    "trains (train), compares a few settings (research.sweep.execute), searches many "
    "(research.tune), and exports or pushes a run",
    """\
Change a config through `settings`, as KEY=VALUE. A call of train returns when the run has ended. \
To compare settings, make a sweep: create, add one row for each value, execute, then decide. A row \
takes any new name as its delta, with `settings`; the anchor is the config as it stands. To train \
on other rows, leave data.train as it is, and set training.stages=[{method: sft, data: FILE}]. A \
run that failed its gate is a finding: report it, and don't train until one passes by luck.""",
    ("train", *_SWEEPING),
    (
        *("research.sweep.render", "research.sweep.validate", "research.sweep.promote"),
        *("research.tune", "export", "push", "queue.propose"),
    ),
)
OPTIMIZE = Role(
    "optimize",
    "makes a config train faster, and no worse",
    "Call optimize. Keeping no change is a sound result. Report what it kept, and the new config.",
    ("optimize",),
)
CODE = Role(
    "code",
    "changes code in a copy of the project, runs the tests there, and shows the diff",
    "Follow the code skill. The person applies the copy, and you can't.",
    tuple(
        sorted(
            (name for name in SKILL_TOOLS["code"] if name not in ("code.apply", "code.discard")),
            key=lambda name: name != "code.diff",
        )
    ),
    skills=("code",),
)
WORKERS = {role.name: role for role in (DATA, EVAL, TRAIN, OPTIMIZE, CODE)}
WRITTEN = {"worker.conduct": CONDUCT} | {role.key: role.method for role in WORKERS.values()}
"""The prompts that can be evolved, by key."""
