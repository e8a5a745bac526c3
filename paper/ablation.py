"""Whether rewarding coherence helps."""

from concurrent.futures import ThreadPoolExecutor

from paper import common, sweeping, tasks


def measure() -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda task: sweeping.sweep(task, "coherence", sweeping.ARMS), tasks.TASKS))


if __name__ == "__main__":
    common.main(__doc__, measure, list, lambda: None)
