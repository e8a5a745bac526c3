"""Tiers, and the entitlements that each gives. Only a camp's resources need one."""

from collections.abc import Iterable

TIERS = ("FREE", "PAID")
ENTITLEMENTS = {
    "managed_training": "Train on the camp's machine.",
    "python_rewards": "Have Python code of one's own run there. No tier gives this.",
}
_GIVEN_BY = {"FREE": (), "PAID": ("managed_training",)}


def entitlements_of(tier: str, grants: Iterable[str] = ()) -> list[str]:
    return sorted({*_GIVEN_BY[tier], *grants})
