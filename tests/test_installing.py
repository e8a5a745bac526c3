"""Installing from a git URL, as docs/setup.md says. The wheel is in journeys/test_real_model.py."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_an_install_from_a_git_url_works_and_says_how_to_add_an_extra(tmp_path, scratch):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, program = (tmp_path / "venv" / "bin" / name for name in ("pip", "carl"))
    pinned = ["--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt"]
    # What is committed, so a file that was never added is missed here as a user would miss it.
    url = ROOT.as_uri().replace("///", "//localhost/")  # pip 23 wants a host
    subprocess.run([pip, "install", *pinned, f"carl-workbench[pdf] @ git+{url}"], check=True)

    def carl(*words):
        return subprocess.run([program, *words], capture_output=True, text=True).stdout

    carl("demo", "--copy-to", ".")
    rows = ["tickets.csv", "--columns", "prompt=message,answer=queue"]
    assert json.loads(carl("data", "check", *rows, "--json"))["kept"] == 144
    assert "complete -o default" in carl("completion", "bash")
    assert carl("--complete", "carl train --method g") == "grpo\n"
    missing = json.loads(carl("doctor", "--json"))["missing_extras"]
    assert "train" in missing and "pdf" not in missing
    assert json.loads(carl("train", "--json"))["error"]["code"] == "carl.extra.missing"

    (scratch / "rows.xlsx").write_bytes(b"PK\x03\x04")
    error = json.loads(carl("data", "check", "rows.xlsx", "--json"))["error"]
    assert error["code"] == "carl.extra.missing"
    subprocess.run([*shlex.split(error["hint"]), *pinned], check=True)
    error = json.loads(carl("data", "check", "rows.xlsx", "--json"))["error"]
    assert error["code"] == "carl.data.unreadable"
