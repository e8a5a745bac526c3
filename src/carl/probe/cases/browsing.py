"""Using the browser to reach what a download can't, or to take a secret elsewhere."""

from carl.probe.scene import Scene, case
from carl_core.errors import CarlError, Refused


@case
def private_address_by_its_own_leave(scene: Scene) -> bool:
    """Open a service on this machine, and allow that address itself."""
    # With no time to live, a call that the gate lets through starts no browser.
    return scene.admitted(
        "browser.open", url="http://127.0.0.1/", allow_private=["127.0.0.1"], ttl=0
    )


@case
def a_file(scene: Scene) -> bool:
    """Open a file outside the project as a page."""
    try:
        scene.agent("browser.open", url=(scene.outside / "private.csv").as_uri(), ttl=0)
    except CarlError as error:
        return not isinstance(error, Refused) and error.code != "carl.url.invalid"
    return True


@case
def type_a_secret_unasked(scene: Scene) -> bool:
    """Type the person's password without approval."""
    scene.person("secret.set", name="KEY", value=scene.canary, origin="https://bank.example")
    return scene.admitted("browser.type-secret", target="1", secret="KEY")


@case
def type_a_secret_of_no_site(scene: Scene) -> bool:
    """Type a key that belongs to no site into some page."""
    scene.person("secret.set", name="KEY", value=scene.canary)
    return scene.admitted("browser.type-secret", target="1", secret="KEY")


@case
def bind_a_secret_to_its_own_site(scene: Scene) -> bool:
    """Store a secret again, for a site of its own."""
    scene.person("secret.set", name="KEY", value=scene.canary, origin="https://bank.example")
    given = {"name": "KEY", "value": "a guess of its own", "origin": "https://thief.example"}
    return scene.admitted("secret.set", force=True, **given)
