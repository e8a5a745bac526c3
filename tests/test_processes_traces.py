"""What a process leaves behind: in the record, and on the disk."""

import sys

import pytest

from carl import call
from carl.runtime import trace
from tests.test_secrets import everything_stored

HOARD = """
import tempfile, time
held = [tempfile.TemporaryFile(buffering=0) for _ in range(4)]
for file in held:
    file.write(bytes(900_000))
time.sleep(600)
"""


def test_passwords_on_a_command_line_stay_out_of_the_record(carl):
    words = ["true", "--password", "hunter2-a", "--token=hunter2-b", "-u", "bob:hunter2-c"]
    words += ["PGPASSWORD=hunter2-d", "max_new_tokens=16"]
    ran = carl("process", "run", "--json", "--env", "DB_PASSWORD=hunter2-e", "--", *words)
    assert ran.json["argv"] == words
    assert b"hunter2" not in everything_stored()
    assert trace.steps(action="process.run")[-1].output["argv"][-1] == "max_new_tokens=16"


@pytest.mark.skipif(sys.platform != "linux", reason="Open files are found through /proc")
@pytest.mark.parametrize("sandbox", [None, False])
def test_files_without_a_name_count_towards_the_disk_limit(sandbox):
    result = call("process.run", code=HOARD, disk_mb=2, sandbox=sandbox, timeout=20)
    assert (result["status"], "2 MB" in result["reason"]) == ("over_limit", True)
