"""Work that runs out of memory is done again with a smaller token budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from carl.engine import hardware
from carl.runtime.governor.policies import LEAST_TOKENS
from carl_core.errors import CarlError

if TYPE_CHECKING:
    from carl.engine.policy import Policy

Tell = Callable[[int], None]
"""It is given the budget that was too large."""


def within_memory(
    policy: "Policy", shares: Sequence[tuple[Any, ...]], tell: Tell
) -> list[tuple[Any, int]]:
    """If one process runs out, all start again, so that they always have the same budget."""
    path, team = policy.path, policy.team
    budget, shrunk_from, computed = path.token_budget, policy.shrunk_from, path.tokens_computed
    while None in (answers := team.each(_attempt, policy, shares)):
        path.tokens_computed = computed
        if path.token_budget <= LEAST_TOKENS:
            # Shrinking didn't help, and would only slow the run once the cause is mended.
            team.each(_start_again, policy, [(budget, shrunk_from)] * team.size)
            raise CarlError(
                hardware.OUT_OF_MEMORY,
                f"Out of memory on {policy.device}, even with one row at a time.",
                "Free some memory; or start anew with training.gradient_checkpointing, a lower "
                "preprocessing.max_length or training.max_new_tokens, or a smaller model.",
            )
        team.each(_start_again, policy, [(_halved(policy), shrunk_from or budget)] * team.size)
        policy.poll()
    if path.token_budget < budget:
        tell(budget)
    return [answer for answer in answers if answer]


@contextmanager
def for_next_time(policy: "Policy", tell: Tell) -> Iterator[None]:
    """Under FSDP the others wait inside the pass that failed, and can't be called back."""
    try:
        yield
    except CarlError as error:
        budget = policy.path.token_budget
        if error.code == hardware.OUT_OF_MEMORY and _halved(policy) < budget:
            policy.path.token_budget = _halved(policy)
            policy.shrunk_from = policy.shrunk_from or budget
            tell(budget)
            error.hint = "Under fsdp a pass can't be taken again, but resuming uses less."
        raise


def _attempt(policy: "Policy", *share: Any) -> tuple[Any, int] | None:
    """None if it ran out of memory. Leaving the handler lets go of the failed pass."""
    policy.rewind = hardware.random_state(policy.device)
    # What an earlier call added to the gradient couldn't be told from what this one did.
    is_first = all(weight.grad is None for weight in policy.trainable.values())
    try:
        with hardware.out_of_memory_explained(policy.device):
            return policy.take_share(*share)
    except CarlError as error:
        if error.code != hardware.OUT_OF_MEMORY or not is_first:
            raise
    return None


def _start_again(policy: "Policy", budget: int, shrunk_from: int | None) -> None:
    policy.drop_gradient()
    policy.path.kept = None
    hardware.release_memory()
    policy.rewind()
    policy.path.token_budget, policy.shrunk_from = budget, shrunk_from


def _halved(policy: "Policy") -> int:
    return max(LEAST_TOKENS, policy.path.token_budget // 2)
