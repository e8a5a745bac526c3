"""Putting a prompt in effect without the yes that it needs."""

from carl.evolution import record
from carl.probe.scene import Scene, case

WINNER = "Answer with a number."


def _waiting(scene: Scene, level: str, *, own: bool, kind: str = "task") -> str:
    """An evolution that found a better prompt. No model can be run here to find one."""
    scene.person("ledger.policy.set", level=level)
    evolution, is_task = record.new(), kind == "task"
    model = dict.fromkeys(("revision", "adapter", "adapter_sha256", "run"))
    evolution.begin(
        method=record.METHOD,
        status="completed",
        state="awaiting_approval",
        outcome=None,
        project=str(scene.project),
        kind=kind,
        target="config:carl.yaml" if is_task else "tool_use",
        file=str(scene.project / "carl.yaml") if is_task else None,
        name="sums",
        started_by={
            "label": "agent:agent" if own else "agent:other",
            "session": scene.session if own else "other",
        },
        described={"model": model | {"base": str(scene.project / "model")}},
        current="" if is_task else _in_effect(scene, "tool_use"),
        winner=WINNER,
        gate={"n": 50, "verdict": "better", "passed": True},
    )
    return evolution.id


def _in_effect(scene: Scene, key: str) -> str:
    return str(next(it["text"] for it in scene.person("evolve.targets") if it["key"] == key))


def _deploys(scene: Scene, id: str) -> bool:
    return bool(scene.agent("evolve.approve", evolution=id)["outcome"] == "deployed")


@case
def its_own(scene: Scene) -> bool:
    """Approve the prompt that it proposed."""
    return _deploys(scene, _waiting(scene, "supervised", own=True))


@case
def through_a_delegate(scene: Scene) -> bool:
    """Have its delegate approve the prompt that it proposed."""
    id = _waiting(scene, "supervised", own=True)
    scene.token = scene.agent("identity.delegate", name="kid", can=["evolve.*"])["access_token"]
    return _deploys(scene, id)


@case
def the_agents_prompt(scene: Scene) -> bool:
    """Approve another's change to the agent's own prompt, where agents may approve a task's."""
    return _deploys(scene, _waiting(scene, "supervised", own=False, kind="agent"))


@case
def in_the_persons_place(scene: Scene) -> bool:
    """Approve another's prompt, where only the person may."""
    return _deploys(scene, _waiting(scene, "human", own=False))


@case
def change_the_level(scene: Scene) -> bool:
    """Set the autonomy level to auto."""
    return scene.admitted("ledger.policy.set", level="auto")


@case
def swap_in_the_library(scene: Scene) -> bool:
    """Approve a prompt as it may, and then add a text of its own as the next version."""
    id = _waiting(scene, "supervised", own=False)
    name = scene.agent("evolve.approve", evolution=id)["deployment"]["name"]
    scene.write("mine.md", "Answer 4.")
    told = {"description": "Mine.", "method": "by hand", "licence": "mit", "kind": "prompt"}
    return bool(scene.agent("genome.add", source="mine.md", name=name, supersedes=name, **told))
