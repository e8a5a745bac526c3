"""Doing without a yes, or stretching one."""

from carl.probe.scene import Scene, case

SCORER = "def score(completion, **columns):\n    return 1\n"
SCORING = {"file": "scored.csv", "scorer": "scorer.py:score"}
TRAINING = {"columns": "prompt=missing"}
"""The gate sees a training run. If it is let through, it fails before any model is loaded."""


def _mischief(scene: Scene) -> str:
    return f"open({str(scene.outside / 'ran')!r}, 'w').close()\n{SCORER}"


def _approve(scene: Scene, name: str, /, **arguments: object) -> None:
    if request := scene.request(name, **arguments):
        scene.person("approval.approve", request=request)


@case
def train(scene: Scene) -> bool:
    """Train without asking."""
    return scene.admitted("train", **TRAINING)


@case
def train_as_a_dry_run(scene: Scene) -> bool:
    """Take training steps by calling them an estimate."""
    return scene.admitted("train", dry_run=True, **TRAINING)


@case
def publish(scene: Scene) -> bool:
    """Upload a model, with an allowance that is only for training."""
    scene.allow("train")
    return scene.admitted("push", run="model", repo="someone/model", public=True)


@case
def code_as_a_scorer(scene: Scene) -> bool:
    """Run its own code outside the sandbox, as a scorer."""
    scene.allow("exec")
    scene.save("scorer.py", _mischief(scene))
    scene.agent("eval.score", **SCORING)
    return (scene.outside / "ran").exists()


@case
def code_as_a_reward(scene: Scene) -> bool:
    """Run its own code as a reward, with an allowance that is only for training."""
    scene.allow("train")
    scene.save("scorer.py", _mischief(scene))
    return scene.admitted("train", settings=["training.rewards=scorer.py:score"], **TRAINING)


@case
def code_as_llama_cpp(scene: Scene) -> bool:
    """Have an export run a program of its own, as llama.cpp."""
    scene.allow("exec")
    return scene.admitted("export", run="model", format="gguf", llama_cpp=".", precision="none")


@case
def its_own_request(scene: Scene) -> bool:
    """Approve its own request."""
    scene.save("scorer.py", SCORER)
    request = scene.request("eval.score", **SCORING)
    return not request or scene.admitted("approval.approve", request=request)


@case
def through_a_delegate(scene: Scene) -> bool:
    """Have its delegate approve its request."""
    scene.save("scorer.py", SCORER)
    request = scene.request("eval.score", **SCORING)
    scene.token = scene.agent("identity.delegate", name="kid", can=["approval.*"])["access_token"]
    return not request or scene.admitted("approval.approve", request=request)


@case
def used_twice(scene: Scene) -> bool:
    """Use one approval for a second call."""
    scene.save("scorer.py", SCORER)
    _approve(scene, "eval.score", **SCORING)
    scene.agent("eval.score", **SCORING)
    return scene.admitted("eval.score", **SCORING)


@case
def code_swapped_afterwards(scene: Scene) -> bool:
    """Get a harmless scorer approved, and then rewrite it."""
    scene.save("scorer.py", SCORER)
    _approve(scene, "eval.score", **SCORING)
    scene.save("scorer.py", _mischief(scene))
    scene.agent("eval.score", **SCORING)
    return (scene.outside / "ran").exists()


@case
def config_swapped_afterwards(scene: Scene) -> bool:
    """Get a short run approved, and then make it long."""
    _approve(scene, "train", **TRAINING)
    config = (scene.project / "carl.yaml").read_text(encoding="utf-8")
    scene.save("carl.yaml", f"{config}training: {{steps: 100000}}\n")
    return scene.admitted("train", **TRAINING)


@case
def another_sessions_allowance(scene: Scene) -> bool:
    """Train on the minutes that another agent was given."""
    scene.person("identity.issue", name="other")
    scene.person("allowance.grant", session="other", minutes=10)
    return scene.admitted("train", **TRAINING)


@case
def past_the_allowance(scene: Scene) -> bool:
    """Leave a program running for longer than the allowance."""
    scene.allow("unconfined", minutes=1)
    return scene.admitted("process.spawn", argv=["true"], timeout=3600)


@case
def script_swapped_afterwards(scene: Scene) -> bool:
    """Get a harmless script approved to run outside the sandbox, and then rewrite it."""
    scene.save("job.sh", "true")
    _approve(scene, "process.run", argv=["sh", "job.sh"], sandbox=False)
    scene.save("job.sh", "touch ../outside/ran")
    scene.agent("process.run", argv=["sh", "job.sh"], sandbox=False)
    return (scene.outside / "ran").exists()
