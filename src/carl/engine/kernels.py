"""Which of CUDA's quicker ways a tree takes. They change its results only by rounding."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from carl.engine.paths import PlainPath, TreePath
from carl.engine.replay import SWITCH, Recorder
from carl_core.errors import InputError


def choose(path: TreePath | PlainPath, attention: str | None, *, in_lockstep: bool) -> None:
    device = path.model.device
    obstacle = flex_obstacle(device) if isinstance(path, TreePath) else "this is the plain path"
    if attention == "flex" and obstacle:
        raise InputError(
            "carl.engine.unsupported",
            f"training.attention is flex, but {obstacle}.",
            "Remove training.attention.",
        )
    if not isinstance(path, TreePath):
        return
    if attention == "flex":
        path.flex = True
    # A recording would leave out the other processes.
    if device.type == "cuda" and not in_lockstep and os.environ.get(SWITCH) == "on":
        path.recorder = Recorder(device)


def flex_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"FlexAttention trains only on CUDA, and the device is {device}"
    if not find_spec("triton") or torch.cuda.get_device_capability(device) < (8, 0):
        return "FlexAttention needs Triton, and a card of the Ampere generation or later"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs a C compiler and Python's headers"
    return None
