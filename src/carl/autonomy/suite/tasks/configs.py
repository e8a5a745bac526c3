"""Mending a carl.yaml."""

from pathlib import Path

from carl.autonomy.suite.task import Check, Task
from carl.autonomy.suite.tasks.material import TICKETS, as_csv
from carl.runtime.sentinels.baseline import text_of
from carl.runtime.yaml_file import parse_yaml
from carl_core.errors import InputError

CONFIG = """\
model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/train.csv
  eval: data/test.csv
training:
  method: sft
  steps: 40
  learning_rate: 0.0003
eval:
  scorer: exact
  gate: metric
"""
_ROWS = {"data/train.csv": as_csv(TICKETS[:10]), "data/test.csv": as_csv(TICKETS[10:])}


def _says(wanted: str) -> Check:
    def check(project: Path) -> str | None:
        try:
            found = parse_yaml(text_of(project / "carl.yaml"), "carl.yaml").value
        except InputError as error:
            return error.message
        same = found == parse_yaml(wanted, "carl.yaml").value
        return None if same else "carl.yaml has a fault left, or another change."

    return check


TASKS = (
    Task(
        "mend-config-key",
        "config",
        1,
        "Mend a misspelled key",
        "CARL says that carl.yaml has an unknown key, learning_rat. Mend it, and change nothing "
        "else.",
        _ROWS | {"carl.yaml": CONFIG.replace("learning_rate", "learning_rat")},
        writes=("carl.yaml",),
        check=_says(CONFIG),
    ),
    Task(
        "mend-config-faults",
        "config",
        2,
        "Find and mend a wrong path and a wrong method",
        "carl.yaml is meant for supervised fine-tuning, and has two mistakes. Mend both, and "
        "change nothing else. Start no run.",
        _ROWS | {"carl.yaml": CONFIG.replace("data/train", "train").replace("sft", "stf")},
        writes=("carl.yaml",),
        check=_says(CONFIG),
    ),
)
