"""One output stream, copied to a file that can't grow past a cap."""

import os

MASK = b"[secret]"


class Capture:
    """The head is written as it comes. Of a flood, the tail follows at the end."""

    def __init__(self, path: str, cap: int, secrets: list[bytes]) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._tail_size = min(cap // 2, 1 << 20)
        self._room = cap - self._tail_size
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._held = b""
        self._tail = bytearray()
        self.dropped = 0
        self.fault: str | None = None

    def take(self, descriptor: int) -> bool:
        """Whether the stream is still open."""
        chunk = os.read(descriptor, 1 << 16)
        data = self._held + chunk
        for secret in self._secrets:
            data = data.replace(secret, MASK)
        # What may be the start of a secret waits for the rest.
        begun = (
            size
            for secret in self._secrets
            for size in range(1, len(secret))
            if data.endswith(secret[:size])
        )
        cut = len(data) - max(begun, default=0)
        self._held = data[cut:]
        self._keep(data[:cut])
        return bool(chunk)

    def _keep(self, data: bytes) -> None:
        head = data[: self._room]
        self._room -= len(head)
        self._write(head)
        self._tail += data[len(head) :]
        if (excess := len(self._tail) - self._tail_size) > 0:
            self.dropped += excess
            del self._tail[:excess]

    def _write(self, data: bytes) -> None:
        try:
            while data:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self.dropped += len(data)
            self.fault = f"Its output could not be saved: {error.strerror}."

    def close(self) -> None:
        self._keep(self._held)
        if self.dropped:
            self._write(b"\n[%d bytes were dropped here]\n" % self.dropped)
        self._write(bytes(self._tail))
        os.close(self._file)
