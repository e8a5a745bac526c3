"""When a note stops: what the person can do about it, and what is cleared away."""

from carl.autonomy.notes import Note
from carl.runtime.access import identities
from carl_core.errors import CarlError
from carl_core.steps import Chain, Draft


def what_to_do(note: Note) -> str:
    id = note.id[:8]
    if not note.waiting:
        hint = ((note.result or {}).get("error") or {}).get("hint")
        return str(hint or "") if note.status == "failed" else ""
    ways = {
        "approval": f"`carl queue show {id}`, then `carl queue approve {id}` or `reject`.",
        "answer": f'Answer with `carl queue answer {id} "…"`.',
    }
    return f"{note.waiting['hint']} {ways.get(note.waiting['for'], '')}".strip()


def close(note: Note) -> None:
    """Its agents and their allowance end with it, and how it ended is signed."""
    from carl.runtime import recording
    from carl.runtime.access import allowances

    if note.kind == "prose" and not note.identity:
        identities.revoke_session(note.id)
        allowances.revoke([each.id for each in allowances.granted(note.id)])
    chain, error = Chain(note.id, note.author, recording.keep), (note.result or {}).get("error")
    draft = Draft("note.end", {"note": note.id, "content": note.content}, note.result)
    draft.details = {"effects": ["write"], "status": note.status}
    chain.add(chain.finish(draft, 0, CarlError(**error) if error else None))
