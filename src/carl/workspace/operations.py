"""`carl init`, `env`, `project init`, `config`, `trust`, `doctor`, `update` and `completion`."""

from carl.workspace.completion import completion
from carl.workspace.configuring import set_config, show_config
from carl.workspace.diagnosing import doctor
from carl.workspace.first_run import init
from carl.workspace.interview.operation import env
from carl.workspace.projects import init_project
from carl.workspace.trusting import (
    acknowledge,
    disable_trust,
    enable_trust,
    reset_trust,
    trust_status,
)
from carl.workspace.updating import update

__all__ = [
    "acknowledge",
    "completion",
    "disable_trust",
    "doctor",
    "enable_trust",
    "env",
    "init",
    "init_project",
    "reset_trust",
    "set_config",
    "show_config",
    "trust_status",
    "update",
]
