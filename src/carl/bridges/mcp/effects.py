"""The most that each tool does. Its annotations say so, and the gate holds it to that."""

from carl.runtime import gate, index
from carl.runtime.operation import EFFECTS, Effect
from carl_core.errors import Refused

READS: frozenset[Effect] = frozenset({"read"})
FETCHES: frozenset[Effect] = frozenset({"read", "network"})
ANYTHING: frozenset[Effect] = frozenset(EFFECTS) - {"govern"}

# Of operations whose effects follow from their arguments. One that isn't here may do ANYTHING.
_BOUNDS: dict[frozenset[Effect], str] = {
    READS: """run.show run.status run.wait evolve.show evolve.targets queue.proposals
        research.sweep.list research.sweep.next research.sweep.validate research.sweep.audit
        config.show trust.status rules file.list file.read file.search skill.list skill.load
        code.read code.search code.diff contract.verify ledger.policy.check ledger.verify
        handle.read handle.head handle.tail handle.digest handle.describe""",
    FETCHES: "data.check infer run.diff run.layers",
    frozenset({"read", "network", "secret"}): "observe",
    frozenset({"read", "write"}): """file.edit file.write code.edit code.write handle.write
        handle.gzip handle.gunzip genome.export ledger.export queue.dismiss project.init""",
    frozenset({"read", "write", "network"}): "data.convert data.curate run.report env",
}
BOUNDED = {name: effects for effects, names in _BOUNDS.items() for name in names.split()}
# A note's work comes later, under the same identity, and may be anything.
_DEFERRING = ("queue.add", "queue.retry", "queue.reply")


def at_most(operation: str) -> frozenset[Effect]:
    fixed = None if operation in _DEFERRING else index.load(operation).fixed
    return BOUNDED.get(operation, ANYTHING) if fixed is None else fixed | READS


def hints(operation: str, effects: frozenset[Effect]) -> dict[str, bool]:
    """Where nothing is known, a hint is the cautious one."""
    # A request may change what it reaches, so the network counts as reading only where listed.
    only_looks = effects == READS or effects == BOUNDED.get(operation) == FETCHES
    return {
        "read_only_hint": only_looks,
        "destructive_hint": not only_looks,
        "idempotent_hint": only_looks,
        "open_world_hint": operation.startswith("browser.")
        or not effects <= {"read", "write", "approve", "secret"},
    }


def hold(request: gate.Request, promised: frozenset[Effect]) -> None:
    if beyond := sorted(request.effects - promised):
        raise Refused(
            "carl.mcp.beyond_annotation",
            f"With these arguments {request.name} would also {' and '.join(beyond)}, "
            f"and the host was told that it would only {' and '.join(sorted(promised))}.",
            f"The person can run `carl {request.name.replace('.', ' ')}`.",
        )
