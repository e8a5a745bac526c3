"""The REPL's loop: which line runs when, and what the prompt stands for."""

import gc
import signal
import sys
import time
from collections import deque
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from carl.cli import terminal, wizards
from carl.cli.repl.approval import Question
from carl.cli.repl.completion import Completions
from carl.cli.repl.conversation import Conversation
from carl.cli.repl.history import SavedHistory, presentable, sets_secret
from carl.cli.repl.jobs import Job, as_person
from carl.cli.repl.lines import command_in, next_aside
from carl.cli.repl.moves import MOVES, greeting
from carl.cli.repl.prompt import Prompt
from carl.cli.repl.screen import Lines, Screen, echo, styled
from carl.cli.repl.status import Status
from carl.runtime import gate
from carl.runtime.operation import Answer
from carl_core.errors import CarlError
from carl_core.redaction import excerpt, mask

STILLNESS = 0.4
"""Seconds without a key before the prompt turns into a question."""
PATIENCE = 1
TIME_TO_STOP = 120


def open_chat(options: dict[str, Any], *, debug: bool) -> int:
    cwd = Path.cwd()
    wizards.before_chat(cwd)
    chat = Chat(cwd, options, debug=debug)
    with terminal.restoring_signals():
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, _end)
        chat.run(options.get("session"), options.get("prompt"))
    # Python would spend a second on collecting an SDK's classes, only to end.
    gc.freeze()
    return 0


def _end(number: int, _: object) -> NoReturn:
    """By unwinding, so that the terminal is put right and child processes are cleared away."""
    if number == signal.SIGHUP:
        for descriptor in (1, 2):
            terminal.discard(descriptor)
    sys.exit(128 + number)


class Chat:
    def __init__(self, cwd: Path, options: dict[str, Any], *, debug: bool) -> None:
        self._cwd, self._debug = cwd, debug
        self._screen, self._conversation = Screen(), Conversation(options)
        self._status = Status(self._conversation, self._screen, cwd)
        self._history = SavedHistory(self._screen.warn)
        self._prompt = Prompt(self, self._screen, self._history, Completions(cwd))
        self._job: Job | None = None
        self._aside: Job | None = None
        """A quick command that runs beside the job."""
        self._waiting: deque[str] = deque()
        self._question: Question | None = None
        self._stray = Lines(self._screen)
        self._offered, self._leaving = "", False

    def run(self, session: str | None, prompt: str | None) -> None:
        self._screen.write(greeting(self._cwd, moves=not (session or prompt)))
        if session:
            self._resume(session)
        if prompt:
            self.submit(prompt.strip())
        stray = self._stray
        try:
            while not self._leaving:
                with redirect_stdout(stray), redirect_stderr(stray):
                    self._prompt.run()
                self._lend_terminal()
            self._close()
        finally:
            if question := self._question:
                question.withdraw()

    def _resume(self, session: str) -> None:
        context = as_person(self._cwd)
        context.emit = lambda event: self._screen.warn(event.message)
        try:
            found = gate.run("session.resume", {"session": session}, context)
        except CarlError as error:
            if (session, error.code) != ("last", "carl.session.not_found"):
                raise
            self._screen.say("There is no session to go on with here, so this is a new one.")
        else:
            self._conversation.resume(found, self._screen)

    def _lend_terminal(self) -> None:
        while self._screen.errands:
            terminal.write(sys.stdout, self._screen.take(), end="")
            errand, outcome = self._screen.errands.popleft()
            try:
                outcome.set_result(errand())
            except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - the job reports it
                outcome.set_exception(KeyboardInterrupt() if type(error) is EOFError else error)
            # If it stopped in mid-line, these spaces wrap, so the prompt won't draw over it.
            terminal.write(sys.stdout, " " * self._screen.size.columns + "\r\x1b[K", end="")

    def _close(self) -> None:
        for job in filter(None, [self._aside, self._job]):
            if not job.done.wait(1):
                terminal.write(sys.stdout, "Stopping. Ctrl-C doesn't wait.")
                job.done.wait(TIME_TO_STOP)
        self._status.parting()
        if session := self._conversation.session:
            self._screen.say(f"\nSession {session[:8]} is saved. `carl -c` goes on with it.", "dim")
        terminal.write(sys.stdout, self._screen.take(), end="")

    def submit(self, line: str) -> None:
        if not line:
            return
        if self._job and self._job.line.startswith("/") and sets_secret(self._job.line):
            self._screen.warn("That line may be the secret, so it was dropped. Wait to be asked.")
            return
        if (question := self._posed) and not line.startswith("!") and command_in(line) is None:
            answer = styled("Approve? ", "yellow") + styled(presentable(line), "bold")
            self._screen.write(self._screen.wrapped(answer, indent=2))
            if objection := question.objection(line):
                self._screen.tell(objection, "yellow")
                return
            self._question = None
            question.reply(line)
            return
        self._history.append_string(line)
        self._waiting.append(line)
        self._start_what_can()

    def _start_what_can(self) -> None:
        if self._aside and not self._aside.done.is_set():
            return
        self._aside = None
        while not self._leaving and (not self._job or self._job.done.is_set()):
            if self._stray.unfinished:
                self._stray.write("\n")
            self._job = self._start(self._waiting.popleft()) if self._waiting else None
            if not self._job:
                return
        # Lines that come in a burst keep their order. Only slow work is overtaken.
        slow = self._job and time.monotonic() - self._job.began > PATIENCE
        if slow and (quick := next_aside(self._waiting)):
            self._waiting.remove(quick)
            self._aside = self._start(quick)

    def _start(self, line: str) -> Job:
        job = Job(line, self._screen, self._cwd, debug=self._debug)
        move = MOVES.get(line) if not self._conversation.session else None
        if command_in(line) == "exit" or line in ("exit", "quit"):
            self.leave()
        elif move and not move.prompt:
            self._offer(move.then)
        else:
            shown = echo(move.intent if move else _shortened(presentable(line)))
            is_prose = not line.startswith("!") and command_in(line) is None
            self._screen.write(self._screen.wrapped(shown, indent=2) if is_prose else shown)
            job.start(lambda job: self._work(job, is_move=bool(move)))
            return job
        job.done.set()
        return job

    def _work(self, job: Job, *, is_move: bool) -> None:
        from carl.cli.repl.commands import Commands

        def ask(request: dict[str, Any]) -> Answer:
            asked.append(question := Question(request, job))
            return self._ask(question)

        asked: list[Question] = []
        commands, job.context.ask = Commands(job, self._conversation, self._offer), ask
        try:
            (commands.move if is_move else commands.carry_out)(job.line)
        finally:
            for question in asked:
                question.withdraw()
            self._status.refresh()

    def _offer(self, text: str) -> None:
        self._offered = text

    def _ask(self, question: Question) -> Answer:
        question.show()
        self._question = question
        try:
            return question.wait()
        finally:
            self._question = None

    @property
    def _posed(self) -> Question | None:
        question = self._question
        return question if question and question.posed else None

    def advance(self) -> bool:
        self._start_what_can()
        if self._offered and not self._job:
            self._prompt.offer(self._prompt.buffer.text or self._offered)
            self._offered = ""
        still = time.monotonic() - self._prompt.edited_at > STILLNESS
        if (question := self._question) and still and not self._prompt.buffer.text:
            question.posed = True
        if self._screen.errands or self._leaving:
            self._prompt.pause()
        return bool(self._job) and (bool(self._waiting) or not self._posed)

    def drawn(self) -> None:
        self._status.start()

    def interrupt(self) -> None:
        if not self._job:
            if not self._prompt.buffer.text:
                self._screen.say("Ctrl-D or /exit leaves.", "dim")
            self._prompt.buffer.reset()
            return
        for job in filter(None, [self._job, self._aside]):
            job.interrupt()
        if self._waiting and not self._prompt.buffer.text:
            self._prompt.offer(self._waiting.popleft())
        while self._waiting:
            unsent = _one_line(self._waiting.popleft())
            self._screen.say(f"Not sent, but the up arrow brings it back: {unsent}", "dim")

    def leave(self) -> None:
        if self._job and not self._job.done.is_set():
            self._job.interrupt()
        self._leaving = True
        self._prompt.pause()

    def live(self) -> str:
        display, question = self._job and self._job.display, self._question
        lines = [display.live(asking=bool(question))] if display else []
        lines += (
            [styled(mask(self._stray.unfinished), "dim")]
            if display and self._stray.unfinished
            else []
        )
        lines += [styled(f"Next: {_one_line(line)}", "dim") for line in self._waiting]
        if question and question.posed:
            lines.append(self._screen.wrapped(styled(question.choices, "yellow")))
        elif question and self._prompt.buffer.text:
            lines.append(styled("An approval waits. Send or clear this line to see it.", "yellow"))
        elif not (self._conversation.session or self._job) and (
            move := MOVES.get(self._prompt.buffer.text)
        ):
            lines.append(styled(f"Enter: {move.about}", "dim"))
        return "\n".join(filter(None, lines))

    def label(self) -> str:
        return "Approve? " if self._posed else "> "

    def placeholder(self) -> str:
        if self._posed:
            return ""
        return "Ctrl-C interrupts" if self._job else "Ask, or type /help"

    def bar(self) -> str:
        return self._status.line(self._screen.size.columns)


def _one_line(line: str) -> str:
    return excerpt(" ".join(presentable(line).split()), 60)


def _shortened(text: str) -> str:
    lines = text.split("\n")
    return "\n".join([*lines[:10], f"({len(lines) - 10} more lines)"]) if len(lines) > 12 else text
