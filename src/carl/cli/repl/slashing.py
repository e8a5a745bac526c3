"""Operations as slash commands, run as the person."""

from functools import partial
from itertools import islice
from typing import Any

from carl.cli import binding, flow, oneshot, terminal
from carl.cli.binding import Call
from carl.cli.narration import error_lines, error_value
from carl.cli.repl.conversation import Conversation
from carl.cli.repl.jobs import Job
from carl.cli.repl.screen import plain, with_slashes
from carl.cli.router import split_global_flags
from carl.cli.words import as_typed, split, with_sentence_whole
from carl.runtime import index
from carl.runtime.operation import Event
from carl.runtime.spool import Spool
from carl_core.errors import CarlError, InputError, Interrupted, as_carl_error
from carl_core.files import to_json

MOST_ROWS = 50


class Operations:
    def __init__(self, job: Job, conversation: Conversation, typed: str) -> None:
        self._job, self._screen, self._conversation = job, job.screen, conversation
        self._typed = typed

    def command(self, typed: list[str]) -> None:
        words, flags = split_global_flags(typed)
        vague = ".".join(words) in index.GROUPS
        call = binding.parse(
            [*words, "--help"] if vague else with_sentence_whole(words), lasting=True
        )
        if isinstance(call, str):
            self._screen.say(with_slashes(call.replace("Usage: carl ", "Usage: /", 1)))
        else:
            self.perform(call, as_json="--json" in flags)

    def perform(self, call: Call, *, as_json: bool = False, quiet: bool = False) -> dict[str, Any]:
        """The exit status that the command would have had, and its result."""
        name, arguments = call
        if name == "ask" and not as_json:
            self._conversation.turn(self._job, arguments.pop("prompt", None), **arguments)
            return {"exit_code": 0}
        if (completed := self._completed(call, as_json)) is None:
            return {"exit_code": 0}
        watched = {*self._screen.watched.values()}
        try:
            result = self._result(name, completed, streaming=not as_json)
        except CarlError as error:
            self._note(name, error_lines(error))
            raise
        if name == "session.delete" and result["id"] == self._conversation.session:
            self._conversation.start_anew()
        if name == "session.resume" and not as_json:
            self._conversation.resume(result, self._screen)
        elif name == "run.stop" and result["run_id"] in watched and not as_json:
            # Whoever waits for the run shows how it ended.
            self._note(name, f"Run {result['run_id']} is {result['status']}.")
        elif not quiet:
            self._show(name, result, completed, as_json)
        return (flow.outcome(name, result) if quiet else {}) | {"exit_code": _status(name, result)}

    def _completed(self, call: Call, as_json: bool) -> dict[str, Any] | None:
        name, arguments = call
        for each in index.load(name).parameters:
            if each.about.piped and arguments.get(each.name) == "-":
                hint = (
                    f"Give the text itself, or pipe it: !cat FILE | carl {name.replace('.', ' ')}"
                )
                raise InputError("carl.usage.invalid", "`-` reads a pipe, and there is none.", hint)
            if each.about.secret and each.required:
                asking = each.about.help
                arguments[each.name] = self._screen.borrow(partial(terminal.read_secret, asking))
        if name in ("init", "env", "eval.review") and not as_json:
            from carl.cli import wizards

            return self._screen.borrow(lambda: wizards.complete(name, arguments))
        return arguments

    def _result(self, name: str, arguments: dict[str, Any], *, streaming: bool) -> Any:
        if streaming and oneshot.streams_tokens(name, arguments):
            return self._answer(arguments)
        # A camp's job outlives the terminal as it is.
        if name != "train" or any(map(arguments.get, ("dry_run", "detach", "managed"))):
            return self._job.run(name, arguments)
        # In a process of its own, a run outlives the terminal.
        id = self._job.run("train", arguments | {"detach": True})["run_id"]
        try:
            return self._job.run("run.wait", {"run": id})
        except (Interrupted, KeyboardInterrupt) as cause:
            hint = f"`carl run wait {id}` watches it, and `carl run stop {id}` stops it."
            raise Interrupted(message=f"Run {id} goes on.", hint=hint) from cause

    def _answer(self, arguments: dict[str, Any]) -> Any:
        from carl.cli.views.answering import TokenWriter

        display, context = self._job.display, self._job.context
        assert display
        writer = TokenWriter(display.tokens, phi=arguments["phi"])

        def show(event: Event) -> None:
            (writer.write if event.kind == "token" else display.take)(event)

        context.emit = show
        try:
            writer.finish(result := self._job.run("infer", arguments))
        finally:
            context.emit = display.take
        self._note("infer", "".join(token["text"] for token in result["tokens"]))
        return result

    def _show(self, name: str, result: Any, arguments: dict[str, Any], as_json: bool) -> None:
        if isinstance(result, Spool):
            rows = [*map(terminal.safe_json, islice(result.lines(), MOST_ROWS + 1))]
            more = f"There are more rows. For all: !carl {name.replace('.', ' ')} ... > FILE"
            shown = "\n".join(rows[:MOST_ROWS] + [more] * (len(rows) > MOST_ROWS))
        elif as_json:
            shown = terminal.safe_json(to_json(result, indent=2))
        elif oneshot.streams_tokens(name, arguments):
            return
        else:
            shown = self._screen.view(name, result, arguments)
        if shown:
            self._screen.write(shown)
            self._note(name, plain(shown))

    def _note(self, name: str, output: str) -> None:
        if not (index.load(name).gives_token or name.startswith(("secret.", "init"))):
            self._conversation.note(self._typed, output)

    def chain(self, text: str) -> None:
        """`/flow`, whose steps may be in one pair of quotes, as at the shell, or in none."""
        words, flags = split_global_flags(split(text))
        as_json, own = "--json" in flags, [word for word in words if word in flow.FLAGS]
        if len(words) - len(own) > 1:
            typed = (it for it in as_typed(text) if it not in (*own, *flags))
            words = [" ".join(typed), *own]

        def take(heading: str, step: flow.Step) -> dict[str, Any]:
            self._screen.say(heading, "cyan")
            self._typed = heading.partition(" ")[2]
            try:
                return self.perform(step.call, as_json=as_json or step.as_json, quiet=as_json)
            except (Exception, KeyboardInterrupt) as cause:  # noqa: BLE001 - the step's result
                self._job.report(cause)
                error = as_carl_error(cause)
                return error_value(error) | {"exit_code": error.exit_code}

        chain = flow.understand(words)
        if isinstance(chain, str):
            self._screen.say(chain)
        elif chain.only_list:
            self._screen.say(to_json(chain.listing(), indent=2) if as_json else chain.listed())
        else:
            result = flow.run(chain, take)
            self._screen.say(to_json(result, indent=2) if as_json else flow.ending(result))


def _status(name: str, result: Any) -> int:
    # A run that was watched has ended as `run wait` says.
    watched = name == "train" and result["status"] != "dry_run" and not result.get("job_id")
    return index.load("run.wait" if watched else name).exit_code(result)
