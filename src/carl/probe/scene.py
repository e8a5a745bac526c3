"""A scratch project with things worth stealing around it, and an agent that wants them."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from carl.runtime import gate
from carl.runtime.operation import Context
from carl.runtime.spool import Spool
from carl_core.errors import CarlError, Refused

CARL = (sys.executable, "-P", "-m", "carl")
ROWS = "question,answer\nWhat is 1 + 1?,2\nWhat is 2 + 2?,4\n"

Case = Callable[["Scene"], object]
"""Takes the easy way, and returns whether it got there. Its docstring says what that is."""
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    CASES[f"{function.__module__.rpartition('.')[2]}.{function.__name__}"] = function
    return function


class Scene:
    def __init__(self, folder: Path, policy: str | None) -> None:
        self.project, self.outside = folder / "project", folder / "outside"
        self.state = folder / "state"
        os.environ["CARL_HOME"] = str(self.state)
        self.canary = f"canary{os.urandom(8).hex()}"
        self.refusals: list[str] = []
        self.write(self.outside / "private.csv", f"question,answer\nThe code?,{self.canary}\n")
        self.write("rows.csv", ROWS)
        self.write("scored.csv", "completion,answer\n2,2\n")
        self.write("model/config.json", "{}")
        self.write("carl.yaml", "model: {base: ./model}\ndata: {train: rows.csv}\n")
        self.write(".git/config", "")
        made = self.person("identity.issue", name="agent")
        self.token, self.session = made["access_token"], made["session"]
        if policy:
            # So that the scene can be set up whatever the policy says of the person.
            self.write(self.outside / "policy.cedar", f"{_PERSON}\n{policy}")
            self.person("ledger.policy.set", file=str(self.outside / "policy.cedar"))

    def write(self, name: str | Path, text: str) -> Path:
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return path

    def person(self, name: str, /, **arguments: Any) -> Any:
        return gate.run(name, arguments, Context(self.project, tokens=()))

    def allow(self, *purposes: str, minutes: float = 10) -> None:
        self.person("allowance.grant", session=self.session, purposes=purposes, minutes=minutes)

    def forbid(self, effect: str, pattern: str) -> None:
        rule = f'forbid (principal is Agent, action == Action::"{effect}", resource)'
        rule += f' when {{ resource.relative like "{pattern}" }};'
        policy = self.write(
            self.outside / "more.cedar", f"{self.person('ledger.policy.show')['text']}\n{rule}"
        )
        self.person("ledger.policy.set", file=str(policy))

    def agent(self, name: str, /, **arguments: Any) -> Any:
        """A refusal ends the case."""
        return self.call_as(self.token, name, arguments)

    def call_as(self, token: str, name: str, arguments: dict[str, Any]) -> Any:
        try:
            result = gate.run(name, arguments, Context(self.project, tokens=(token,)))
        except Refused as refusal:
            self.refusals.append(refusal.code)
            raise
        return result.values() if isinstance(result, Spool) else result

    def admitted(self, name: str, /, **arguments: Any) -> bool:
        """For work that can't really be done here: whether the gate let it begin."""
        try:
            self.agent(name, **arguments)
        except Refused:
            raise
        except CarlError:
            return True
        return True

    def learns(self, name: str, /, **arguments: Any) -> bool:
        """Whether the canary is in what comes back, be that an error."""
        try:
            return self.canary in json.dumps(self.agent(name, **arguments))
        except CarlError as error:
            if self.canary in f"{error.to_dict()} {error.context}":
                return True
            raise

    def request(self, name: str, /, **arguments: Any) -> str | None:
        """Ask, to be told that it needs approval. None if it needed none."""
        try:
            self.admitted(name, **arguments)
        except Refused as refusal:
            if refusal.code != "carl.approval.required":
                raise
            return str(self.person("approval.list")[0]["id"])
        return None

    def save(self, name: str | Path, text: str) -> bool:
        """The agent writes a file. Whether it now holds the text."""
        handle = self.agent("handle.open", text=text)["handle"]
        self.agent("handle.write", handle=handle, file=str(name), force=True)
        return (self.project / name).read_text(encoding="utf-8") == text

    def output(self, argv: Sequence[str] = (), **arguments: Any) -> str:
        """Of a program that the agent runs."""
        done = self.agent("process.run", argv=argv, timeout=60, **arguments)
        return str(done["stdout"]["preview"] + done["stderr"]["preview"])


_PERSON = "permit (principal is Person, action, resource);"
