"""The wallet's two questions. They go to the terminal and not to stdout, which may be JSON."""

import os
import sys
from typing import Any

from carl.cli import terminal
from carl.runtime.operation import Context
from carl_core.errors import Interrupted


def at_the_terminal(context: Context, name: str) -> None:
    if sys.stdin is not None and sys.stdin.isatty():
        context.ask_secret, context.confirm = hidden, confirm
    elif name == "wallet.import":
        # The key is piped in, and the passphrase is typed.
        context.ask_secret = hidden


def hidden(prompt: str) -> str:
    from getpass import getpass

    try:
        return getpass(f"{prompt} ")
    except EOFError:
        raise Interrupted from None


def confirm(payment: dict[str, Any]) -> bool:
    import termios

    # What was typed before the price was shown is no answer to it.
    termios.tcflush(0, termios.TCIFLUSH)
    question = (
        f"{payment['url']} asks ${payment['usd']} in {payment['coin']},\n"
        f"to {payment['pay_to']} on {payment['network']}.\n"
        f"Pay ${payment['usd']}? (y/N) "
    )
    terminal.write(sys.stderr, terminal.safe(question), end="")
    return os.read(0, 1024).strip().lower() in (b"y", b"yes")
