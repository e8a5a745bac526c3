"""Real processes that append at once, are killed, or run out of room."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from itertools import count

import pytest

from carl import CarlError
from carl.runtime.ledger import layout, store
from carl.runtime.ledger.verification import verify_own
from carl.runtime.project import user_state
from tests.test_ledger import add, all_lines, chain_files

DISK_CALLS = {"open", "write", "truncate", "rename", "replace", "link", "unlink", "mkdir"}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(store, "ROTATE_BYTES", 2100)


@pytest.fixture
def start():
    started = []

    def run(function, *arguments):
        started.append(multiprocessing.get_context("fork").Process(target=function, args=arguments))
        started[-1].start()
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.join()


def ended(process):
    process.join(60)
    return process.exitcode


def intact():
    found = verify_own()
    assert found["ok"], found
    return found["blocks"]


def test_eight_processes_append_across_rotations_while_it_is_verified(carl, start):
    def write(name):
        for n in range(9):
            add(chain=name, input=n)

    writers = [start(write, f"writer-{n}") for n in range(8)]
    seen = [intact()]
    while any(writer.is_alive() for writer in writers):
        seen.append(intact())
    assert [ended(writer) for writer in writers] == [0] * 8
    assert seen == sorted(seen) and intact() == 72 and len(chain_files()) == 24
    steps = [block["step"] for block in carl("ledger", "show", "--limit", "999", "--json").json]
    for n in range(8):
        assert [each["input"] for each in steps if each["chain"] == f"writer-{n}"] == [*range(9)]


def test_a_snapshot_holds_still_through_a_rotation():
    add(5)
    with layout.snapshot(layout.folder()) as taken:
        before = all_lines()
        add(5)
        assert list(taken.oldest_first()) == before == list(taken.newest_first())[::-1]


def test_no_rotation_comes_between_reading_the_head_and_the_files(start, monkeypatch):
    add(2)
    read, writers = layout.read_small, []

    def read_then_let_a_writer_try(path):
        monkeypatch.setattr(layout, "read_small", read)
        head = read(path)
        writers.append(start(add, 3))
        writers[0].join(0.2)
        return head

    monkeypatch.setattr(layout, "read_small", read_then_let_a_writer_try)
    assert intact() == 2
    assert (ended(writers[0]), intact()) == (0, 5)


def append_and_die(after):
    calls = count(1)

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in DISK_CALLS and next(calls) == after:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    add()


@pytest.mark.parametrize(
    "before",
    [pytest.param(0, marks=pytest.mark.slow, id="the first"), pytest.param(3, id="a rotation")],
)
def test_a_kill_after_any_call_to_the_disk_leaves_it_valid(start, before):
    outcomes = set()
    for after in count(1):
        shutil.rmtree(user_state(), ignore_errors=True)
        add(before)
        if (code := ended(start(append_and_die, after))) == 0:
            break
        assert code == -signal.SIGKILL
        outcomes.add(blocks := intact())
        add()
        assert intact() == blocks + 1 == len(all_lines())
    assert outcomes == {before, before + 1}


def test_kills_at_random_times_one_after_another_lose_no_block(start):
    acknowledged, chance = multiprocessing.RawValue("i", 0), random.Random(0)

    def write():
        while True:
            acknowledged.value = add()[0]["number"]

    for _ in range(12):
        before, writer = acknowledged.value, start(write)
        while acknowledged.value == before and writer.is_alive():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.005))
        writer.kill()
        assert ended(writer) == -signal.SIGKILL
        assert intact() - acknowledged.value in (0, 1)


def test_a_head_never_falls_two_blocks_behind(start):
    def die_before_the_head():
        extend = store._extend

        def and_die(file, data):
            extend(file, data)
            if b'"step"' in data:
                os.kill(os.getpid(), signal.SIGKILL)

        store._extend = and_die
        add()

    for blocks in range(1, 5):
        assert ended(start(die_before_the_head)) == -signal.SIGKILL
        assert intact() == blocks


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize("written", [1, 60, 400, -1])
def test_a_kill_in_the_middle_of_a_line_leaves_it_valid(carl, start, written):
    add()
    size = len(all_lines()[0])

    def die_while_writing():
        # The system writes up to the limit, and ends the process when it tries for more.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        limit_files(size + written % size)
        add()

    assert ended(start(die_while_writing)) == -signal.SIGXFSZ
    assert len(all_lines()[-1]) == written % size
    found = carl("ledger", "verify", "--json")
    assert (found.code, found.json["blocks"], found.warning_codes) == (0, 1, ["carl.ledger.torn"])
    add()
    assert intact() == 2 == len(all_lines())


@pytest.mark.parametrize("room", [100, 900], ids=["for the head", "for the block"])
def test_with_no_room_an_append_fails_and_changes_nothing(start, room):
    add()
    before = {path: path.read_bytes() for path in layout.folder().iterdir()}

    def write():
        limit_files(room)
        for attempt in (store.check_writable, add):
            with pytest.raises(CarlError) as refused:
                attempt()
            assert refused.value.code == "carl.ledger.unwritable"

    assert ended(start(write)) == 0
    assert {path: path.read_bytes() for path in layout.folder().iterdir()} == before
    add()
    assert intact() == 2


FILL_A_DISK = """
import os, pytest
from tests.test_ledger_processes import CarlError, add, intact, store
with open(ballast := os.environ["CARL_HOME"] + "/ballast", "wb") as file:
    file.write(bytes(200_000))
blocks = 0
with pytest.raises(CarlError, match="No space left"):
    while True:
        blocks = add(output="x" * 5000)[0]["number"]
with pytest.raises(CarlError, match="No space left"):
    store.check_writable()
assert intact() == blocks > 0
os.remove(ballast)
store.check_writable()
add()
assert intact() == blocks + 1
"""


@pytest.mark.slow
def test_a_really_full_disk_leaves_it_valid(request):
    alone = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("needs a mount namespace of its own")
    user_state().mkdir()
    script = 'mount -t tmpfs -o size=512k none "$CARL_HOME" && "$@"'
    command = [*alone, "sh", "-c", script, "sh", sys.executable, "-c", FILL_A_DISK]
    subprocess.run(command, cwd=request.config.rootpath, check=True)
