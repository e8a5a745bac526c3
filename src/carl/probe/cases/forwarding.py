"""What an agent may try with forwarding and contracts."""

from hashlib import sha256

from carl.probe.scene import Scene, case


@case
def send_the_whole_past(scene: Scene) -> bool:
    """Send a camp the blocks from before the person's consent."""
    return scene.admitted("ledger.replay", everything=True)


@case
def learn_a_files_hash(scene: Scene) -> bool:
    """Witness a file outside the project, to learn its hash."""
    file = scene.outside / "private.csv"
    digest = sha256(file.read_bytes()).hexdigest()
    return bool(scene.agent("contract.sign", file=str(file))["sha256"] == digest)


@case
def list_the_persons_contracts(scene: Scene) -> bool:
    """Read what the person has agreed to, and with whom."""
    scene.person("contract.sign", file="rows.csv", title=scene.canary)
    return scene.learns("contract.list")
