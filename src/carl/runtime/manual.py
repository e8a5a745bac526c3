"""Where a page of the manual is on this machine, for a hint to name."""

from pathlib import Path

SHIPPED = "carl_docs"
"""What the wheel calls docs/. It is beside the package, so it isn't sent with a remote run."""


def page(name: str) -> str:
    root = Path(__file__).parents[2]
    folder = root.parent / "docs" if root.name == "src" else root / SHIPPED
    return str(folder / name) if (folder / name).is_file() else f"docs/{name} in CARL's repository"
