"""The system's Chromium or Chrome. CARL never downloads one."""

import os
import shutil
from pathlib import Path

from carl_core.errors import CarlError

VARIABLE = "CARL_BROWSER"
_USUAL = (
    *("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome"),
    "/opt/google/chrome/chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)


def find() -> str:
    named = os.environ.get(VARIABLE)
    for each in [named] if named else _USUAL:
        if found := shutil.which(each):
            return str(Path(found).absolute())
    raise CarlError(
        "carl.browser.missing",
        f"{VARIABLE} is {named}, which is no program." if named else "There is no Chromium here.",
        "Install Chromium or Chrome (`apt install chromium`, `brew install --cask google-chrome`), "
        f"or set {VARIABLE} to its program.",
    )
