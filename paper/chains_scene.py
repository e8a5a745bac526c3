"""A scratch project and user state, in which a scripted agent works through the real gate."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from carl.runtime import gate, trace
from carl.runtime.operation import Answer, Context
from carl_core.errors import CarlError
from carl_core.steps import Step


class Agent:
    def __init__(self, folder: Path) -> None:
        made = gate.run("identity.issue", {"name": "bot"}, Context(folder))
        self.folder, self.token, self.session = folder, made["access_token"], made["session"]

    def call(self, name: str, /, *, approved: bool = True, **arguments: Any) -> Any:
        context = Context(self.folder, tokens=(self.token,))
        if approved:
            context.ask = lambda request: Answer(True, tokens=())
        return gate.run(name, arguments, context)

    def step(self, name: str, /, **arguments: Any) -> Step:
        """However it ends."""
        with suppress(CarlError):
            self.call(name, **arguments)
        return trace.steps(1, action=name)[0]

    def write(self, name: str, text: str) -> str:
        step = self.step("file.write", path=name, text=text, force=True)
        assert step.outcome == "ok", step.error
        return step.id

    def be_denied(self) -> None:
        assert self.step("consent.set", flag="telemetry", value="on").outcome == "denied"


@contextmanager
def scene(files: Mapping[str, str]) -> Iterator[Agent]:
    with tempfile.TemporaryDirectory() as made:
        (folder := Path(made).resolve() / "work").mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        own = {"CARL_HOME": str(folder.parent / "state"), "CARL_GOVERNOR_SENSORS": "off"}
        with patch.dict(os.environ, own):
            yield Agent(folder)
