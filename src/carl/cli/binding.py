"""Operations as Typer commands. Only the one that was asked for is imported."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, get_origin

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from carl.cli import outline
from carl.cli.words import SENTENCE_AFTER
from carl.runtime import index
from carl.runtime.operation import Parameter
from carl.runtime.principal import inherited_tokens
from carl_core.errors import InputError

# The router takes these out before Typer sees them. They are declared so that help lists them.
GLOBAL_FLAGS = {"json": "Print one JSON value on stdout.", "debug": "Show tracebacks."}
METAVARS: dict[object, str] = {
    each: metavar
    for kind, metavar in ((int, "N"), (float, "NUMBER"), (str, "TEXT"))
    for each in (kind, kind | None)
}


class _AsTyped:
    def coerce(self, value: Any, **_: Any) -> Any:
        return value


def _lighten(parameters: list[Any], callback: object) -> list[Any]:
    """Typer converts values with pydantic, which doubles start-up. Text and flags need none."""
    declared = {"help": bool, **getattr(callback, "__annotations__", {})}
    for parameter in parameters:
        if declared.get(parameter.name) in (bool, str, str | None):
            parameter.get_runtime_param = _AsTyped
    return parameters


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class _HelpWanted(Exception):
    """Typer would print it, and not every front door shows text in that way."""


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _lighten(super().get_params(ctx), self.callback)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [re.sub("[{}]", "", piece) for piece in super().collect_usage_pieces(ctx)]

    def get_help(self, ctx: Any) -> str:
        for parameter in self.params:
            if isinstance(parameter, TyperArgument):
                # `RUN <str>` says no more than `RUN`.
                parameter.display_type_rich = lambda ctx: None  # type: ignore[method-assign]
        raise _HelpWanted(super().get_help(ctx) + outline.examples(_name(ctx.command_path)))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _lighten(super().get_params(ctx), self.callback)

    def get_help(self, ctx: Any) -> str:
        raise _HelpWanted(super().get_help(ctx))


def parse(words: Sequence[str], *, lasting: bool = False) -> Call | str:
    """A call, or the help that was asked for. A `lasting` process has a use for every operation."""
    if words and words[0] in ("-h", "--help"):
        in_full = "--all" in words or bool(inherited_tokens())
        return outline.overview(_offered(words), in_full=in_full)
    try:
        return _parsed(words, lasting)
    except _HelpWanted as wanted:
        return str(wanted)
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "carl")
        name = _name(command)
        taken = index.load(name).parameters if name in index.OPERATIONS else []
        if any(each.about.secret and each.required for each in taken):
            # Typer's message would repeat the words, and one of them may be the secret.
            advice = " If you typed a secret, it is in your shell's history." * (not lasting)
            raise InputError(
                "carl.usage.invalid",
                f"`{command}` takes a name and its flags. The value comes from stdin or a prompt.",
                f"Try `{command} --help`.{advice}",
            ) from None
        message, hint = error.format_message(), f"Try `{command} --help`."
        if [*words[:2]] in (["config", "get"], ["config", "list"]):
            message, hint = f"No such command '{words[1]}'.", "`carl config show` has every value."
        elif not lasting:
            hint += _on_quoting(name, words, message)
        raise InputError("carl.usage.invalid", message, hint) from error


def _name(command_path: str) -> str:
    return ".".join(command_path.split()[1:])


def _parsed(words: Sequence[str], lasting: bool, *, negatives: bool = False) -> Call:
    parsed: list[Call] = []
    command = typer.main.get_command(_app(words, parsed.append, lasting, negatives))
    try:
        command.main(list(words), prog_name="carl", standalone_mode=False)
    except typer.TyperException as error:
        if negatives or not re.match(r"No such option: -[\d.]", error.format_message()):
            raise
        return _parsed(words, lasting, negatives=True)
    return parsed[0]


def _on_quoting(name: str, words: Sequence[str], message: str) -> str:
    too_many = "extra argument" in message
    if too_many and name in SENTENCE_AFTER:
        return " Text of several words goes in quotes."
    unknown = message.startswith("No such command") and len(words) > 2
    if not (too_many or unknown) or any(word.startswith("-") for word in words):
        return ""
    return f' To say it to the agent, quote it: carl "{" ".join(words[:3])} ..."'


def _app(
    words: Sequence[str], keep: Callable[[Call], None], lasting: bool, negatives: bool
) -> typer.Typer:
    options: dict[str, Any] = {
        "cls": _Group,
        "add_completion": False,
        "rich_markup_mode": None,
        "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 100},
    }
    root = typer.Typer(**options)
    # With a callback, it stays a group even when it has one command.
    root.callback()(lambda: None)
    groups, offered = {"": root}, _offered(words)
    summaries = {name: it.summary for name, it in index.OPERATIONS.items() if it.command or lasting}
    summaries |= outline.DOORS
    # Building every command would take longer than a light one runs.
    if asked := [name for name in summaries if [name.partition(".")[0]] == [*words[:1]]]:
        summaries = {name: summaries[name] for name in asked}
    for group, summary in index.GROUPS.items():
        if inside := [name for name in summaries if name.startswith(f"{group}.")]:
            groups[group] = typer.Typer(help=summary, **options)
            above, _, word = group.rpartition(".")
            groups[above].add_typer(groups[group], name=word, hidden=not {*inside} & {*offered})
    for name, summary in summaries.items():
        path = name.split(".")
        parameters = outline.parameters(name) if list(words[: len(path)]) == path else []
        group, _, verb = name.rpartition(".")
        register = groups[group].command(
            verb,
            cls=_Command,
            help=summary,
            epilog=outline.EPILOGS.get(name),
            hidden=name not in offered,
            # A negative number is then an argument.
            context_settings={"ignore_unknown_options": negatives},
        )
        register(_command(name, parameters, keep))
    return root


def _offered(words: Sequence[str]) -> Collection[str]:
    """An agent's help lists only what it may call."""
    if not ({"-h", "--help"} & {*words} and inherited_tokens()):
        return [*index.OPERATIONS, *outline.DOORS]
    from carl.runtime.access import tokens, tools

    return [*tools.visible_tools(tokens.narrowest(inherited_tokens())), "flow"]


def _command(
    name: str, parameters: list[Parameter], keep: Callable[[Call], None]
) -> Callable[..., None]:
    def command(**values: Any) -> None:
        given = {each.name: values[each.name] for each in parameters}
        keep(Call(name, {key: value for key, value in given.items() if value is not None}))

    declared = [_declare(parameter) for parameter in parameters]
    declared += [
        (flag, bool, typer.Option(False, f"--{flag}", help=text))
        for flag, text in GLOBAL_FLAGS.items()
    ]
    command.__annotations__ = {key: kind for key, kind, _ in declared}
    command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=kind)
            for key, kind, info in declared
        ]
    )
    return command


def _declare(parameter: Parameter) -> tuple[str, Any, Any]:
    about, kind = parameter.about, parameter.type
    default = ... if parameter.required else parameter.default
    if get_origin(kind) is Sequence:
        kind, default = list[str] | None, None
    if about.positional:
        shown = about.metavar or parameter.name.upper()
        return parameter.name, kind, typer.Argument(default, help=about.help, metavar=shown)
    flag = outline.flag(parameter)
    metavar = about.metavar or METAVARS.get(parameter.type)
    return parameter.name, kind, typer.Option(default, flag, help=about.help, metavar=metavar)
