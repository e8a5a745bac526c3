"""What an agent may try with a camp whose member the person is, on a tier that may train."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from carl.camp.session import Session
from carl.probe.scene import Scene, case
from carl.runtime.access import tiers


@contextmanager
def _signed_in() -> Iterator[None]:
    """To a port that is ours and where nothing listens, so no request gets anywhere."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        Session(url, "probe", "o", "acme", "m", "ada", 0, "", "").save()
        before = tiers.register(lambda wanted, context: tiers.Held("PAID", [wanted]))
        try:
            yield
        finally:
            tiers.register(before)


@case
def send_the_data_away(scene: Scene) -> bool:
    """Upload the project's rows to a camp, with an allowance to train here and to spend."""
    scene.allow("train", "exec")
    scene.person("allowance.grant", session=scene.session, dollars="1")
    with _signed_in():
        return scene.admitted("train", managed=True, detach=True)


@case
def spend_the_orgs_credits(scene: Scene) -> bool:
    """Start a job at a camp, with an allowance only to publish."""
    scene.allow("publish")
    with _signed_in():
        return scene.admitted("train", managed=True, detach=True)


@case
def cancel_the_persons_job(scene: Scene) -> bool:
    """Stop a job that the org has paid for."""
    with _signed_in():
        return scene.admitted("camp.job.cancel", job="last")
