"""Operations as Typer commands. Only the one that was asked for is imported."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, get_origin

import typer
from typer.core import TyperCommand, TyperGroup

from carl.runtime import index
from carl.runtime.operation import Parameter
from carl.runtime.principal import inherited_tokens
from carl_core.errors import InputError

HELP = "Post-train a language model, and find out whether it really got better."
EPILOG = (
    "New here? `carl demo` trains a small model in a couple of minutes. Every command takes --json."
)

# The router takes these out before Typer sees them. They are declared so that help lists them.
GLOBAL_FLAGS = {"json": "Print one JSON value on stdout.", "debug": "Show tracebacks."}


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


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _lighten(super().get_params(ctx), self.callback)


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _lighten(super().get_params(ctx), self.callback)


def parse(words: Sequence[str]) -> tuple[str, dict[str, Any]] | None:
    """The operation and its arguments, or None if the words asked for help, which is now shown."""
    parsed: list[tuple[str, dict[str, Any]]] = []
    try:
        typer.main.get_command(_app(words, parsed.append)).main(
            list(words), prog_name="carl", standalone_mode=False
        )
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "carl")
        name = ".".join(command.split()[1:])
        if name in index.OPERATIONS and any(p.about.secret for p in index.load(name).parameters):
            # Typer's message would repeat the words, and one of them may be the secret.
            raise InputError(
                "carl.usage.invalid",
                f"`{command}` takes a name and its flags. The value comes from stdin or a prompt.",
                f"Try `{command} --help`. If you typed a secret, it is in your shell's history.",
            ) from None
        raise InputError(
            "carl.usage.invalid", error.format_message(), f"Try `{command} --help`."
        ) from error
    return parsed[0] if parsed else None


def _app(words: Sequence[str], keep: Callable[[tuple[str, dict[str, Any]]], None]) -> typer.Typer:
    options: dict[str, Any] = {
        "cls": _Group,
        "add_completion": False,
        "rich_markup_mode": None,
        "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 100},
    }
    root = typer.Typer(help=HELP, epilog=EPILOG, **options)
    groups, offered = {"": root}, _offered(words)
    for group, summary in index.GROUPS.items():
        groups[group] = typer.Typer(help=summary, **options)
        above, _, word = group.rpartition(".")
        shown = any(name.startswith(f"{group}.") for name in offered)
        groups[above].add_typer(groups[group], name=word, hidden=not shown)
    for name, entry in index.OPERATIONS.items():
        if not entry.command:
            continue
        path = name.split(".")
        parameters = index.load(name).parameters if list(words[: len(path)]) == path else []
        parameters = [each for each in parameters if not each.about.secret]
        group, _, verb = name.rpartition(".")
        register = groups[group].command(
            verb, cls=_Command, help=entry.summary, hidden=name not in offered
        )
        register(_command(name, parameters, keep))
    return root


def _offered(words: Sequence[str]) -> Collection[str]:
    """An agent's help lists only what it may call."""
    if not ({"-h", "--help"} & {*words} and inherited_tokens()):
        return index.OPERATIONS
    from carl.runtime.access import tokens, tools

    return tools.visible_tools(tokens.narrowest(inherited_tokens()))


def _command(
    name: str, parameters: list[Parameter], keep: Callable[[tuple[str, dict[str, Any]]], None]
) -> Callable[..., None]:
    def command(**values: Any) -> None:
        given = {each.name: values[each.name] for each in parameters}
        keep((name, {key: value for key, value in given.items() if value is not None}))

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
        return parameter.name, kind, typer.Argument(default, help=about.help, metavar=about.metavar)
    flag = about.flag or f"--{parameter.name.replace('_', '-')}"
    return parameter.name, kind, typer.Option(default, flag, help=about.help, metavar=about.metavar)
