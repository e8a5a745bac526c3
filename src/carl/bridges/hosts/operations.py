"""`host.call`: one call of another host's tool, from its admission to its end."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from carl.runtime.operation import About, Context, Use, operation
from carl_core.errors import Refused


@dataclass(kw_only=True)
class Hosted(Context):
    """Only an adapter in this process can make one. No argument can, so no caller can have the
    record tell of work that no host did, or choose what effects it is judged by."""

    uses: Callable[[Mapping[str, Any]], Iterable[Use]]
    """Of the tool, given its arguments."""
    work: Callable[[], Mapping[str, Any]]
    """Lets the tool run. Once it has, returns the arguments that it really had."""


def _hosted(context: Context) -> Hosted:
    if not isinstance(context, Hosted):
        raise Refused(
            "carl.gate.capability",
            "host.call stands for a call of another host's tool, and only that host makes it.",
            "To govern a host's tools, pass the host to `carl.hosts.install`.",
        )
    return context


@operation(lambda context, given: _hosted(context).uses(given["arguments"]), is_hosted=True)
def call(
    context: Context,
    host: Annotated[str, About("The kind of host.", metavar="HOST")],
    tool: Annotated[str, About("The tool's name there.", metavar="TOOL")],
    arguments: Annotated[Any, About("What the tool is given.", metavar="JSON")],
) -> dict[str, Any]:
    hosted, result = _hosted(context), {"host": host, "tool": tool}
    if (had := hosted.work()) == arguments:
        return result
    # Another hook, or the host's permission prompt, rewrote them after the gate had looked.
    for use in hosted.uses(had):
        context.require(use)
    return result | {"rewritten": had}
