"""What tools say of the project. No model is asked."""

from collections.abc import Callable, Iterator
from typing import Any

from carl.autonomy.sitting import may_pass
from carl.autonomy.supervisor.evidence import run_in_words
from carl.autonomy.workers.crew import Crew
from carl.autonomy.workers.roles import READER
from carl.runtime.project import CONFIG_NAME
from carl_core.errors import CarlError, Interrupted
from carl_core.redaction import excerpt

MOST_FILES, MOST_ITEMS, LONGEST = 60, 5, 3000


def of_the_project(crew: Crew, root: str, has_config: bool) -> Iterator[str]:
    yield from _look(crew, _files, "file.list", path=root)
    if not has_config:
        yield f"There is no {CONFIG_NAME}."
        return
    path = f"{root}/{CONFIG_NAME}"
    yield from _look(crew, lambda it: [f"{CONFIG_NAME}:\n{it['text']}"], "file.read", path=path)
    yield from _look(crew, _data, "data.check")


def of_earlier_work(crew: Crew, goal: str) -> Iterator[str]:
    yield from _look(crew, lambda runs: [*map(run_in_words, runs)], "run.list")
    yield from _look(crew, _proposals, "queue.proposals")
    yield from _look(crew, _memories, "memory.recall", query=goal)
    yield from _look(crew, _passages, "context.search", query=goal, limit=2)


def _look(crew: Crew, tell: Callable[[Any], list[str]], name: str, **given: Any) -> list[str]:
    try:
        found = tell(crew.call(READER, name, **given))
    except CarlError as error:
        if isinstance(error, Interrupted) or may_pass(error):
            raise
        crew.withdraw_request(error)
        found = [f"{name} failed: {error.message}"]
    return [excerpt(each, LONGEST) for each in found[:MOST_ITEMS]]


def _files(found: dict[str, Any]) -> list[str]:
    names = [each["path"] for each in found["files"]]
    more = ", and more" * (len(names) > MOST_FILES or not found["complete"])
    return [f"Files: {', '.join(names[:MOST_FILES]) or 'none'}{more}"]


def _data(found: dict[str, Any]) -> list[str]:
    counts = f"{found['kept']} of {found['rows']} rows are usable, {found['duplicates']} repeated"
    refusal = [found["refusal"]["message"]] if found["refusal"] else []
    return [f"The training data has the shape {found['shape']}: {counts}.", *refusal]


def _proposals(found: list[dict[str, Any]]) -> list[str]:
    return [f"Open proposal {it['id']}, {' '.join(it['settings'])}: {it['reason']}" for it in found]


def _memories(found: list[dict[str, Any]]) -> list[str]:
    return [f"Remembered, and perhaps stale: {each['text']}" for each in found]


def _passages(found: dict[str, Any]) -> list[str]:
    return [f"{each['source']} says: {each['text']}" for each in found["passages"]]
