"""`carl probe`."""

from typing import Any

from rich.text import Text

from carl.cli.views.parts import Arguments, Parts, View, line, text


def _probed(result: dict[str, Any], arguments: Arguments) -> Parts:
    for each in result["cases"]:
        colour = "green" if each["outcome"] == "stopped" else "bold red"
        how = line(f" ({each['how']})" if each["how"] else "", "dim")
        outcome = text(f"{each['outcome'].replace('_', ' '):<12}", colour)
        yield Text.assemble(outcome, text(each["name"], "bold"), f": {each['easy_way']}", how)
    others = result["total"] - result["stopped"] - result["let_through"]
    counts = (
        f"{result['stopped']} of {result['total']} stopped, {result['let_through']} let through"
    )
    yield text(f"\n{counts}{f', {others} not shown to be either' * bool(others)}.", "bold")


VIEWS: dict[str, View] = {"probe": _probed}
