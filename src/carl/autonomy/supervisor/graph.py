"""The stages as a LangGraph, with a checkpoint in the note's folder after each."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any, cast, get_args

from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from carl.autonomy.sitting import Sitting
from carl.autonomy.supervisor import results
from carl.autonomy.supervisor.ledgers import Ledgers, Stage, blank
from carl.autonomy.supervisor.progress import Progress
from carl.autonomy.supervisor.stages import Move, Stages
from carl.autonomy.workers.crew import Crew
from carl_core.errors import CarlError

CHECKPOINTS = "checkpoints.db"
MOST_STAGES = 100_000
"""The note's caps are what bound it."""
_WAYS: dict[Stage, tuple[str, ...]] = {
    "interview": ("explore", "await"),
    "explore": ("research",),
    "research": ("plan",),
    "plan": ("execute", "plan", "await"),
    "execute": ("evaluate",),
    "evaluate": ("execute", "plan", "recommend", "await"),
    "recommend": ("await",),
    "await": ("interview", "explore", "execute", END),
}


def supervise(sitting: Sitting) -> dict[str, Any]:
    note = sitting.note
    _keep_from_langsmith()
    crew, progress = Crew(sitting), Progress(note.root, note.id, sitting.context)
    stages = Stages(sitting, crew, progress, progress.read())
    file = note.folder / CHECKPOINTS
    config: Any = {"configurable": {"thread_id": note.id}, "recursion_limit": MOST_STAGES}
    try:
        with closing(sqlite3.connect(file, check_same_thread=False)) as connection:
            # The ledgers are plain data, so nothing in a checkpoint is ever imported.
            saver = SqliteSaver(connection, serde=JsonPlusSerializer(allowed_msgpack_modules=None))
            graph = _graph(stages).compile(checkpointer=saver)
            start = None if saver.get_tuple(config) else blank(note.content)
            ledgers = graph.invoke(start, config, durability="sync")
    except sqlite3.Error as error:
        hint = "Free some disk space. If the file is damaged, add the note anew."
        raise CarlError("carl.database.checkpoints", f"{file}: {error}.", hint) from error
    return cast("dict[str, Any]", ledgers["result"])


def _graph(stages: Stages) -> StateGraph[Ledgers]:
    graph = StateGraph(Ledgers)
    for name in get_args(Stage):
        take = stages.await_ if name == "await" else getattr(stages, name)
        graph.add_node(name, _node(stages.sitting, name, take), destinations=_WAYS[name])
    return graph.add_edge(START, "interview")


def _node(sitting: Sitting, name: Stage, take: Callable[[Ledgers], Move]) -> Any:
    def node(state: Ledgers) -> Command[str]:
        sitting.context.poll()
        shown = {key: value for key, value in state.items() if key not in ("then", "result")}
        sitting.keep(shown={"stage": name, **shown}, result=results.so_far(state))
        # A wait is an exception, here as within a tool, and leaves the last checkpoint standing.
        then, changes = take(state)
        sitting.progressed()
        return Command(goto=then or END, update=changes)

    return node


def _keep_from_langsmith() -> None:
    """With these set for some other project, LangGraph would upload the ledgers."""
    for name in [*os.environ]:
        if name.startswith(("LANGSMITH_", "LANGCHAIN_")) and (
            "TRACING" in name or "HANDLER" in name
        ):
            del os.environ[name]
