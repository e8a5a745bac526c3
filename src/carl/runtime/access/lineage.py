"""A server's connection has a session of its own, and stays under its token's terms."""

from functools import lru_cache

from carl.runtime.database import transaction


# The answer is fixed before the session's first step, and the gate asks at each one.
@lru_cache(1024)
def root_session(session: str) -> str:
    """Its token's, for a connection's session. Any other is its own."""
    query = """SELECT json_extract(token.claims, '$.sid')
        FROM identities AS own JOIN identities AS token
            ON token.id = json_extract(own.claims, '$.parent')
        WHERE json_extract(own.claims, '$.sid') = :it
            AND json_extract(token.claims, '$.sid') != :it"""
    with transaction() as db:
        row = db.execute(query, {"it": session}).fetchone()
    return str(row[0]) if row else session
