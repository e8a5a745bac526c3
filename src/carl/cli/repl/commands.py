"""What a line does: a turn, a shell command, a move, an operation, or one of the REPL's own."""

import os
import re
import signal
import subprocess
from collections.abc import Callable

from carl.cli import outline, terminal
from carl.cli.binding import Call
from carl.cli.repl.conversation import Conversation
from carl.cli.repl.jobs import Job
from carl.cli.repl.lines import COMMANDS, OWN, command_in
from carl.cli.repl.moves import MOVES
from carl.cli.repl.slashing import Operations
from carl.cli.words import split
from carl.runtime import children, index
from carl.runtime.project import CONFIG_NAME, find_project
from carl_core.errors import InputError, nearest

KEYS = """\
Keys:
  Alt-Enter, or \\ then Enter    a new line
  Tab                           complete a command, flag, path or run id
  Up, Ctrl-R                    recall and search what you typed
  Ctrl-C                        interrupt the turn, or clear the line
  !COMMAND                      run it in your shell; the model doesn't see it

Each command takes --help and --json. What it prints goes to the model with your next message."""


class Commands:
    def __init__(self, job: Job, conversation: Conversation, offer: Callable[[str], None]) -> None:
        self._job, self._screen, self._conversation = job, job.screen, conversation
        self._operations, self._offer = Operations(job, conversation, job.line), offer

    def carry_out(self, line: str) -> None:
        if line.startswith("!"):
            self._shell(line[1:])
        elif (command := command_in(line)) is None:
            self._conversation.turn(self._job, line)
        else:
            word, *rest = command.split(maxsplit=1)
            self._command(word, "".join(rest))

    def move(self, key: str) -> None:
        move = MOVES[key]
        if self._job.run("status", self._conversation.choice)["provider"]:
            self._conversation.turn(self._job, move.prompt, intent=move.intent)
            return
        project = find_project(self._job.context.cwd)
        unconfigured = key == "t" and not (project and (project / CONFIG_NAME).is_file())
        for line in ["/env"] if unconfigured else move.commands:
            self._screen.say(line, "cyan")
            Operations(self._job, self._conversation, line).command(split(line[1:]))
        if move.hint:
            self._screen.say(move.hint, "dim")
        self._offer(move.then)

    def _command(self, word: str, rest: str) -> None:
        own = {"help": self._help, "sticky": self._sticky, "model": self._model}
        bare = {"new": self._new, "compact": self._compact, "cost": self._cost}
        if word in OWN and (rest in ("-h", "--help") or (rest and word not in own)):
            takes = {"sticky": " TEXT", "model": " [--provider PROVIDER] [MODEL]"}.get(word, "")
            self._screen.say(f"Usage: /{word}{takes}\n\n  {OWN[word]}")
        elif word in own:
            own[word](rest)
        elif word in bare:
            bare[word]()
        elif word == "flow":
            self._operations.chain(rest)
        elif word in COMMANDS:
            self._operations.command([word, *split(rest)])
        else:
            guess = nearest(word.lower(), COMMANDS)
            message = f"There is no command /{word}." + f" Did you mean /{guess}?" * bool(guess)
            raise InputError("carl.usage.unknown_command", message, "/help lists them.")

    def _help(self, about: str) -> None:
        if command := command_in(f"/{about.lstrip('/')}") if about else None:
            self.carry_out(f"/{command} --help")
            return
        here = "\n".join(["Here:", *(f"  /{name:<12} {summary}" for name, summary in OWN.items())])
        offered = [name for name in [*index.OPERATIONS, "flow"] if name != "ask"]
        self._screen.say("\n\n".join([*outline.sections(offered, "/"), here, KEYS]))

    def _sticky(self, text: str) -> None:
        self._operations.perform(Call("queue.add", {"text": text}))

    def _new(self) -> None:
        left = self._conversation.session
        self._conversation.start_anew()
        back = f" `/session resume {left[:8]}` goes back to the last." if left else ""
        self._screen.say(f"This is a new session.{back}")

    def _compact(self) -> None:
        if self._in_session():
            result = self._conversation.compact(self._job)
            # If it did compact, an event has said so.
            if not result["compacted"]:
                self._screen.write(self._screen.view("session.compact", result, {}))

    def _cost(self) -> None:
        from carl.cli.views.sessions import costs

        if self._in_session():
            found = self._job.run("session.show", {"session": self._conversation.session})
            self._screen.write("\n".join(map(self._screen.drawn, costs(found["cost"]))))

    def _in_session(self) -> bool:
        if not self._conversation.session:
            self._screen.say("Nothing has been said in this session yet.")
        return bool(self._conversation.session)

    def _model(self, text: str) -> None:
        choice = self._conversation.choice
        if words := [it for word in split(text) for it in word.split("=", 1)]:
            provider = choice["provider"]
            if words[0] == "--provider" and len(words) > 1:
                provider, words = words[1], words[2:]
            if len(words) > 1 or "".join(words).startswith("-"):
                usage = "Try /model MODEL, or /model --provider PROVIDER [MODEL]."
                raise InputError("carl.usage.invalid", "That isn't a model's name.", usage)
            choice = {"provider": provider, "model": "".join(words) or None}
        found = self._job.run("status", choice)
        if not found["provider"]:
            self._screen.say("There is no provider. Try /init, or /model --provider local.")
            return
        if choice != self._conversation.choice:
            self._conversation.choice, self._conversation.model = choice, None
        self._screen.say(f"{found['provider']}, {found['model'] or 'the model that it serves'}")
        keep = "This lasts until you leave. /init or /config set keeps a choice."
        self._screen.say(keep if text else "Change it with /model [--provider P] MODEL.", "dim")

    def _shell(self, command: str) -> None:
        def attend() -> int:
            with terminal.restoring_signals():
                # Ctrl-C is the command's.
                signal.signal(signal.SIGINT, lambda *_: None)
                shell = [os.environ.get("SHELL") or "/bin/sh", "-c", command]
                return subprocess.run(shell, env=children.for_the_person(), check=False).returncode

        if not command.strip():
            self._screen.say("Put a command after the !, as in !ls.")
        elif alone := re.fullmatch(r"\s*(cd|pushd|export|unset|source|\.)( [^;&|\n]*)?", command):
            lasts = f"Each ! has a shell of its own, so `{alone[1]}` alone changes nothing."
            mend = "Put `&& COMMAND` after it, or do it before you start CARL."
            self._screen.tell(f"{lasts} {mend}", "yellow")
        elif status := self._screen.borrow(attend):
            self._screen.say(f"Exit status {status if status > 0 else 128 - status}.", "dim")
