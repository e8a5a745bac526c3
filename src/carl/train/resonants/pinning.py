from carl.runtime.operation import Context
from carl.train.schema import Coherence


def pin(settings: Coherence, context: Context) -> None:
    """Replace a resonant's name by its hash, so that the resolved config means one thing."""
