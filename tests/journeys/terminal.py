"""The installed command in a pseudo-terminal, seen through a terminal emulator."""

import os
import signal
import time

import pexpect
import pyte

from tests.conftest import COMMAND

IDLE = "> Ask, or type /help"
UP, DOWN, CTRL_C, CTRL_D = "\x1b[A", "\x1b[B", "\x03", "\x04"
PATIENCE = 120


class _Screen(pyte.Screen):
    def __init__(self, columns, lines):
        super().__init__(columns, lines)
        self.scrollback = []

    def row(self, at):
        return "".join(self.buffer[at][x].data for x in range(self.columns)).rstrip()

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()


def squeezed(text):
    return "".join(text.split())


class Terminal:
    def __init__(self, *words, columns=100, lines=30, cwd=None, **variables):
        own = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
        self.child = pexpect.spawn(
            COMMAND,
            list(words),
            cwd=cwd,
            env=own | {"TERM": "xterm-256color", "SHELL": "/bin/sh"} | variables,
            dimensions=(lines, columns),
        )
        self.child.delaybeforesend = None
        self.child.ptyproc.delayafterclose = 0
        self.screen, self.raw = _Screen(columns, lines), b""
        self.screen.write_process_input = self.child.send
        self._stream = pyte.ByteStream(self.screen)

    @property
    def visible(self):
        return "\n".join(map(self.screen.row, range(self.screen.lines))).rstrip()

    @property
    def text(self):
        """With the scrollback."""
        return "\n".join([*self.screen.scrollback, self.visible])

    def count(self, text):
        """However its lines are wrapped."""
        return squeezed(self.text).count(squeezed(text))

    def press(self, keys):
        self.child.send(keys)

    def enter(self, line):
        self.press(line + "\r")

    def see(self, *texts, times=1):
        self.until(lambda: all(self.count(text) >= times for text in texts), texts)

    def see_idle(self, *texts):
        self.see(*texts, IDLE)

    def until(self, holds, what="the condition"):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            alive = self._read()
            assert alive and time.monotonic() < deadline, f"Never saw {what}:\n{self.text}"

    def ended(self):
        """The exit status."""
        deadline = time.monotonic() + PATIENCE
        while self._read():
            assert time.monotonic() < deadline, f"It never ended:\n{self.text}"
        self.child.wait()
        return self.child.exitstatus

    def leave(self):
        self.see(IDLE)
        self.press(CTRL_D)
        assert self.ended() == 0, self.text
        assert "Traceback" not in self.text

    def close(self):
        if self.child.isalive():
            self.child.kill(signal.SIGKILL)
            self.child.wait()
        self.child.close()

    def _read(self):
        try:
            data = self.child.read_nonblocking(1 << 16, timeout=0.05)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(data)
        return True
