"""Where things are kept: the user's state, and the project."""

import os
from pathlib import Path

CONFIG_NAME = "carl.yaml"


def user_state() -> Path:
    if home := os.environ.get("CARL_HOME"):
        return Path(home).expanduser().resolve()
    from platformdirs import user_data_path

    return user_data_path("carl", appauthor=False)


def find_project(start: Path) -> Path | None:
    """The nearest folder upward with carl.yaml or .carl/, never the home folder itself."""
    start = start.resolve()
    home = Path.home().resolve()
    for folder in (start, *start.parents):
        if folder != home and ((folder / CONFIG_NAME).is_file() or (folder / ".carl").is_dir()):
            return folder
    return None


def runs_folder(start: Path) -> Path:
    project = find_project(start)
    return project / ".carl" / "runs" if project else user_state() / "runs"
