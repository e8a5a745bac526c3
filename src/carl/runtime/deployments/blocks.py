"""Each change of the prompt in effect is a signed block of its own."""

import hashlib
from dataclasses import replace
from typing import Any

from carl.runtime import recording
from carl.runtime.deployments.table import Deployment
from carl_core.steps import Chain, Draft, Step

DEPLOY, WITHDRAW, UNDO = "evolve.deploy", "evolve.withdraw", "evolve.undeploy"


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def step_of(chain: Chain, action: str, it: Deployment, **more: Any) -> Step:
    """Its id follows from what it records, so that a second try can tell if it is signed."""
    told = {
        "evolution": it.evolution,
        "target": it.target,
        "before_sha256": digest(it.before),
        "after_sha256": digest(it.text),
        "artifact": it.artifact,
        "replaced": it.replaced,
        "share": it.share,
    }
    details = {"effects": ["write"], "project": it.project}
    id = digest(f"{it.nonce} {action} {it.share}")[:16]
    return chain.finish(Draft(action, told | more, details=details, id=id), 0)


def sign(chain: Chain, step: Step) -> None:
    from carl.runtime.ledger.browsing import holds

    if not holds(step.id):
        replace(chain, keep=recording.keep).add(step)
