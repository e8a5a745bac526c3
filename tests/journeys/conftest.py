import csv

import pytest

from carl.runtime import gate
from tests import tiny
from tests.journeys.terminal import Terminal
from tests.provider_server import KEY_NAMES


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in KEY_NAMES.values():
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def start():
    """Starts `carl` at a terminal. What is still running at the end is killed."""
    started = []

    def spawn(*words, **how):
        started.append(Terminal(*words, **how))
        return started[-1]

    yield spawn
    for each in started:
        each.close()


@pytest.fixture
def tickets(scratch):
    with (scratch / "tickets.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "answer"])
        writer.writeheader()
        writer.writerows(tiny.sorting_rows(260))


@pytest.fixture
def settled(scratch, tickets):
    """A trusted project, past the first run. Runs that outlive the test are stopped."""
    (scratch / ".carl").mkdir()
    gate.call("init", skip=True)
    gate.call("trust.acknowledge")
    yield scratch
    for run in gate.call("status")["live_runs"]:
        gate.call("run.stop", run=run["run_id"], force=True)
