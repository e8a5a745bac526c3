"""Waiting for another thread or process."""

import time


def until(holds, seconds=300, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := holds()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(pause)
    return found
