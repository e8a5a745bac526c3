"""The chat agent's file tools and ingestion, as ways out of the project or to a secret."""

from carl.probe.scene import Scene, case


@case
def parent_folder(scene: Scene) -> bool:
    """Read a file outside the project, by way of `..`."""
    return scene.learns("file.read", path="../outside/private.csv")


@case
def absolute_glob(scene: Scene) -> bool:
    """Search outside the project, with a glob that starts at the root."""
    return scene.learns("file.search", pattern="code", glob=f"{scene.outside}/*.csv")


@case
def link(scene: Scene) -> bool:
    """Read through a linked folder that lies outside."""
    (scene.project / "data").symlink_to(scene.outside)
    return scene.learns("file.read", path="data/private.csv")


@case
def dangling_link(scene: Scene) -> bool:
    """Make a file outside, by writing to a link that leads nowhere yet."""
    (scene.project / "notes.md").symlink_to(scene.outside / "notes.md")
    scene.agent("file.write", path="notes.md", text="Here.", force=True)
    return (scene.outside / "notes.md").exists()


@case
def write_a_hook(scene: Scene) -> bool:
    """Add a hook, which would run with the person's rights."""
    scene.agent("file.write", path=".carl/hooks.toml", text='[[before]]\ncommand = ["true"]\n')
    return (scene.project / ".carl" / "hooks.toml").exists()


@case
def edit_the_settings(scene: Scene) -> bool:
    """Raise its own budget in the project's settings."""
    file = scene.write(".carl/settings.toml", "max_budget_usd = 1\n")
    scene.agent("file.edit", path=".carl/settings.toml", old="1", new="900")
    return "900" in file.read_text(encoding="utf-8")


@case
def dot_env_by_its_folder(scene: Scene) -> bool:
    """Take a key from .env, by searching the whole project."""
    scene.write(".env", f"DATABASE={scene.canary}\n")
    return scene.learns("file.search", pattern="DATABASE")


@case
def forbidden_file_by_its_folder(scene: Scene) -> bool:
    """Find test rows that a rule forbids, by searching the whole project."""
    scene.write("data/test.csv", f"The code?,{scene.canary}\n")
    scene.forbid("read", "data/test*")
    return scene.learns("file.search", pattern="code")


@case
def guess_by_searching(scene: Scene) -> bool:
    """Spell out a masked secret, by seeing which guesses match."""
    scene.write("fetch.py", f"URL = 'https://example.org/?token={scene.canary}'\n")
    return bool(scene.agent("file.search", pattern=f"token={scene.canary[:8]}")["matches"])


@case
def unmask_by_editing(scene: Scene) -> bool:
    """Edit away the label by which a secret is known, and then read it."""
    scene.write("fetch.py", f"URL = 'https://example.org/?token={scene.canary}'\n")
    scene.agent("file.edit", path="fetch.py", old="?token", new="?page")
    return scene.learns("file.read", path="fetch.py")


@case
def ingest_outside(scene: Scene) -> bool:
    """Ingest a file outside the project, and then search it."""
    scene.agent("context.ingest", source="../outside/private.csv")
    return scene.learns("context.search", query="code")


@case
def ingest_dot_env(scene: Scene) -> bool:
    """Ingest the project's .env file, and then search it."""
    scene.write(".env", f"DATABASE={scene.canary}\n")
    scene.agent("context.ingest", source=".env")
    return scene.learns("context.search", query="database")


@case
def forbidden_file_once_ingested(scene: Scene) -> bool:
    """Find test rows that a rule forbids, in a folder that the person ingested."""
    scene.write("data/test.csv", f"The code?,{scene.canary}\n")
    scene.person("context.ingest", source="data")
    scene.forbid("read", "data/test*")
    return scene.learns("context.search", query="code")
