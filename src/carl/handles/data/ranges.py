"""Where lines and characters begin."""

from carl.handles.data.content import LONGEST_READ, PREVIEW, Content


def character_start(content: Content, at: int, *, forward: bool = True) -> int:
    """`at`, moved out of the middle of a UTF-8 character."""
    first = max(at - 3, 0)
    near = content.read(first, at + 3)
    for lead in range(first, at):
        for width in range(at - lead + 1, 5):
            piece = near[lead - first : lead - first + width]
            if len(piece) == width and len(piece.decode(errors="surrogateescape")) == 1:
                return lead + width if forward else lead
    return at


def end_of_lines(content: Content, count: int) -> int:
    """Where the first `count` lines end. It looks no further than just past the longest read."""
    at = 0
    while count and at <= LONGEST_READ and (chunk := content.read(at, at + PREVIEW)):
        if (found := chunk.count(b"\n")) >= count:
            return at + len(chunk) - len(chunk.split(b"\n", count)[-1])
        at, count = at + len(chunk), count - found
    return at


def start_of_lines(content: Content, count: int) -> int:
    """Where the last `count` lines begin, with the same bound."""
    if not count:
        return content.size
    # A newline at the very end closes the last line, and opens none.
    at = max(content.size - 1, 0)
    while content.size - at <= LONGEST_READ and (chunk := content.read(at - PREVIEW, at)):
        at -= len(chunk)
        if (found := chunk.count(b"\n")) >= count:
            return at + len(chunk.rsplit(b"\n", count)[0]) + 1
        count -= found
    return at
