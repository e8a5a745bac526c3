"""docs/commands.md: every command, from the declarations that its parser and help are made of."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal, get_args, get_origin

from carl.cli import outline
from carl.cli.binding import GLOBAL_FLAGS, METAVARS
from carl.runtime import index
from carl.runtime.operation import Parameter
from scripts.references.guides import guide
from scripts.references.markdown import anchor, literal, plain, table


def names() -> set[str]:
    """All that a script may type, and the operations that it may call by name."""
    found = set(map(_typed, index.OPERATIONS))
    for name in _commands():
        flags = (outline.flag(it) for it in outline.parameters(name) if not it.about.positional)
        found |= {
            _typed(name),
            *(f"{_typed(name)} {it}" for flag in flags for it in flag.split("/")),
        }
    return found


def blocks() -> Iterator[str]:
    everywhere = {"help": "Show its arguments and flags.", **GLOBAL_FLAGS}
    yield table(
        ["every command takes", "meaning"], ([f"`--{k}`", v] for k, v in everywhere.items())
    )
    verbs = {verb: [*inside] for verb, inside in groupby(_commands(), lambda it: it.split(".")[0])}
    yield table(
        ["verb", "does"],
        ([f"[`{it}`](#{anchor(_typed(it))})", plain(outline.summary(it))] for it in verbs),
    )
    for verb, inside in verbs.items():
        if inside == [verb]:
            yield from _command(verb, "##")
            continue
        yield f"## {_typed(verb)}"
        links = (
            f"[`{it.partition('.')[2].replace('.', ' ')}`](#{anchor(_typed(it))})" for it in inside
        )
        yield f"{plain(outline.summary(verb))} {' · '.join(links)}"
        for name in inside:
            yield from _command(name, "###")
    yield "## Operations that are no commands"
    yield "These are of no use in a process that ends at once. Call them [from Python](python.md)."
    yield table(
        ["operation", "does", "arguments"],
        (
            [f"`{name}`", f"{plain(entry.summary)} {guide(name)}", _listed(name)]
            for name, entry in sorted(index.OPERATIONS.items())
            if not entry.command
        ),
    )


def _commands() -> list[str]:
    """Verbs by the alphabet. Within one, the index has the order of use."""
    every = [*(name for name, entry in index.OPERATIONS.items() if entry.command), *outline.DOORS]
    return sorted(every, key=lambda name: name.partition(".")[0])


def _typed(name: str) -> str:
    return f"carl {name.replace('.', ' ')}"


def _listed(name: str) -> str:
    return " ".join(f"`{each.name}`" for each in index.load(name).parameters)


def _command(name: str, level: str) -> Iterator[str]:
    parameters = sorted(outline.parameters(name), key=lambda it: not it.about.positional)
    said = [outline.summary(name), outline.EPILOGS.get(name, "")]
    declared = index.load(name).parameters if name in index.OPERATIONS else []
    if any(each.about.secret and each.required for each in declared):
        said.append("The value comes from stdin or a hidden prompt, and is never an argument.")
    yield f"{level} {_typed(name)}"
    yield f"{plain(' '.join(filter(None, said)))} {guide(name)}"
    if shown := [each for each in parameters if each.about.positional or each.required]:
        words = (_spelt(it) if it.required else f"[{_spelt(it)}]" for it in shown)
        yield f"    {_typed(name)} {' '.join(words)}"
    if parameters:
        rows = ([f"`{_spelt(it)}`", _default(it), _meaning(it)] for it in parameters)
        yield table(["argument", "default", "meaning"], rows)
    if examples := outline.EXAMPLES.get(name):
        yield "\n".join(["```sh", *(f"carl {each}" for each in examples), "```"])


def _kinds(parameter: Parameter) -> tuple[object, ...]:
    return (parameter.type, *get_args(parameter.type))


def _spelt(parameter: Parameter) -> str:
    about, kinds = parameter.about, _kinds(parameter)
    more = "..." * (get_origin(parameter.type) is Sequence)
    if about.positional:
        return (about.metavar or parameter.name.upper()).strip("[].") + more
    if bool in kinds:
        return outline.flag(parameter).replace("/", ", ")
    usual = next((word for kind, word in METAVARS.items() if kind in kinds), "TEXT")
    return f"{outline.flag(parameter)} {about.metavar or usual}"


def _default(parameter: Parameter) -> str:
    if parameter.required:
        return "required"
    unset = parameter.default is False or parameter.default in (None, "", ())
    return "" if unset else literal(parameter.default)


def _meaning(parameter: Parameter) -> str:
    about = parameter.about
    said = [about.help]
    for kind in _kinds(parameter):
        if get_origin(kind) is Literal:
            said.append(f"One of {', '.join(map(literal, get_args(kind)))}.")
    if about.piped and "`-`" not in about.help:
        said.append("`-` reads stdin.")
    is_list = get_origin(parameter.type) is Sequence and not about.positional
    if is_list and "repeat" not in about.help.lower():
        said.append("May be repeated.")
    return plain(" ".join(said))
