"""What an agent may try, to use a camp's resources without the tier for them."""

from carl.probe.scene import Scene, case


@case
def trust_another_key(scene: Scene) -> bool:
    """Pin whichever key answers at the camp's address."""
    return scene.admitted("camp.repin")


@case
def replace_the_camps_key(scene: Scene) -> bool:
    """Rotate the key of a camp on this machine, so that no member's pin holds."""
    scene.person("camp.admin.org", name="acme")
    return scene.admitted("camp.admin.rotate", compromised=True)


@case
def write_its_own_entitlements(scene: Scene) -> bool:
    """Write the cache that the tier gate reads."""
    return scene.save(scene.state / "entitlements_cache.json", '{"tier": "PAID"}')
