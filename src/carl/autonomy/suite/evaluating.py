"""Every contestant on every task, and the folder that tells of it."""

import re
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from carl.agent.intent import classify
from carl.autonomy.suite import inspecting, measures, outside, standings
from carl.autonomy.suite.attempt import Caps
from carl.autonomy.suite.contestants import Contestant
from carl.autonomy.suite.hosting import Host
from carl.autonomy.suite.measures import Row
from carl.autonomy.suite.task import Task
from carl.autonomy.suite.tasks import VERSION
from carl.autonomy.suite.trying import Purse, Trying
from carl.runtime.operation import Context
from carl_core import __version__
from carl_core.errors import Interrupted
from carl_core.files import write_json, write_lines

FORMAT = 1
RESULT = "result.json"


@dataclass
class Evaluating:
    context: Context
    contestants: Sequence[Contestant]
    tasks: Sequence[Task]
    epochs: int
    caps: Caps
    purse: Purse
    folder: Path
    _rows: dict[str, list[Row]] = field(default_factory=dict)

    def run(self) -> dict[str, Any]:
        for who in self.contestants:
            if not who.choice:
                outside.check(self.context, who)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._rows = {each.name: [] for each in self.contestants}
        began = time.time()
        try:
            for whole in (each for each in self.contestants if not each.whole):
                self._try_all([whole, *(it for it in self.contestants if it.whole == whole.name)])
        except (Interrupted, KeyboardInterrupt) as cause:
            self._keep(began, complete=False)
            error = Interrupted()
            error.hint = f"What was judged so far is in {self.folder / RESULT}."
            raise error from cause
        return self._keep(began, complete=True)

    def _try_all(self, variants: Sequence[Contestant]) -> None:
        # Tasks of one intent begin with the same tokens, which a model then has in its cache.
        order = sorted(self.tasks, key=lambda task: (task.is_note, classify(task.prompt)))
        with ExitStack() as stack:
            choice = variants[0].choice
            host = stack.enter_context(closing(Host(self.context, choice))) if choice else None
            for who in variants:
                trying = Trying(
                    self.context, who, self.caps, self.purse, host, self._rows[who.name]
                )
                inspecting.run(trying, order, self.epochs, self._folder_of(who) / "logs")

    def _folder_of(self, who: Contestant) -> Path:
        words = re.findall(r"[\w.]+", who.name, re.ASCII)
        return self.folder / f"{self.contestants.index(who) + 1}-{'-'.join(words)[-60:]}"

    def _keep(self, began: float, *, complete: bool) -> dict[str, Any]:
        whole = {it.name: self._rows[it.name] for it in self.contestants if not it.whole}
        result = {
            "suite_version": VERSION,
            "carl_version": __version__,
            "created": began,
            "complete": complete,
            "folder": str(self.folder),
            "tasks": [task.name for task in self.tasks],
            "epochs": self.epochs,
            "caps": self.caps.shown() | {"max_usd": f"{self.purse.most:f}"},
            "agents": [*map(self._of_agent, self.contestants)],
            "pareto": standings.pareto(whole),
            "features": standings.features(self.contestants, self._rows),
        }
        write_json(self.folder / RESULT, {"format": FORMAT, **result})
        return result

    def _of_agent(self, who: Contestant) -> Row:
        names, folder = [task.name for task in self.tasks], self._folder_of(who)
        rows = sorted(self._rows[who.name], key=lambda it: (names.index(it["task"]), it["epoch"]))
        scores = measures.scores(rows)
        folder.mkdir(exist_ok=True)
        write_lines(folder / "scores.jsonl", ({"id": it, "score": scores.get(it)} for it in names))
        return {
            "name": who.name,
            "kind": "model" if who.choice else "command",
            "without": who.without,
            **measures.of_agent(rows),
            "scores": str(folder / "scores.jsonl"),
            "logs": str(folder / "logs"),
            "attempts": rows,
        }
