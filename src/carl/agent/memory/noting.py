"""What the chat loop remembers by itself."""

from pathlib import Path

from carl.agent.memory import shelves
from carl.agent.memory.record import CHAT_AGENT, Memory, owner_of
from carl.runtime.database import transaction


def note(text: str, layer: int, scope: str, *, session: str, project: str) -> None:
    """`scope` is `session` or `agent`: nothing is shared further unasked."""
    folder = Path(project)
    owner = owner_of(folder, {"session": session, "agent": CHAT_AGENT}[scope])
    memory = Memory.new(text, layer, scope, owner, f"agent:{CHAT_AGENT}", folder)
    with shelves.local() as shelf:
        shelves.keep(shelf, memory)


def forget_session(id: str) -> None:
    query = """DELETE FROM memories
        WHERE scope = 'session' AND substr(owner, instr(owner, ' ') + 1) = ?"""
    with transaction() as db:
        db.execute(query, (id,))
