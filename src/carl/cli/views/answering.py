"""`carl infer`. The answer itself is written as it comes, by `TokenWriter`."""

import sys
from typing import Any, TextIO

from rich.console import Console

from carl.cli import terminal
from carl.cli.views.parts import text
from carl.runtime.operation import Event

# From the least sure up. Orange against blue can be told apart with any colour vision.
BANDS = ((0.6, "bold red"), (0.75, "dark_orange"), (0.9, "default"), (1.01, "dodger_blue1"))


class TokenWriter:
    """With `phi`, a token is coloured; where there is no colour, its phi follows it in brackets."""

    def __init__(self, stdout: TextIO, *, phi: bool) -> None:
        self._stdout, self._phi = stdout, phi
        self._console = Console(file=stdout, highlight=False)
        self._coloured = phi and bool(self._console.color_system) and not self._console.no_color

    def write(self, event: Event) -> bool:
        """Whether anyone is still reading."""
        shown, phi = terminal.safe(event.message), event.data["phi"]
        if self._coloured:
            shown = self._styled(event.message, next(s for below, s in BANDS if phi < below))
        elif self._phi:
            shown += f"[{phi:.2f}]"
        return terminal.write(self._stdout, shown, end="")

    def finish(self, result: dict[str, Any]) -> None:
        """Only the answer goes to stdout, so that it can be piped."""
        terminal.write(self._stdout, "")
        if self._phi:
            line = f"Mean phi {result['phi']:.2f}: how sure the model was, not whether it is right."
            if self._coloured and sys.stderr.isatty():
                labels = [*(f"under {below:g}" for below, _ in BANDS[:-1]), "higher"]
                key = zip(labels, (style for _, style in BANDS), strict=True)
                line += "\n" + ", ".join(self._styled(*entry) for entry in key)
            terminal.write(sys.stderr, line)
        if not result["stopped"]:
            cut = f"Cut off after {len(result['tokens'])} tokens. --max-new-tokens allows more."
            terminal.write(sys.stderr, cut)

    def _styled(self, words: str, style: str) -> str:
        with self._console.capture() as captured:
            self._console.print(text(words, style), end="", soft_wrap=True)
        return captured.get()
