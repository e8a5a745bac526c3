"""The `carl` command."""

import signal
import sys
from typing import NoReturn


def main() -> NoReturn:
    if len(sys.argv) == 3 and sys.argv[1] == "--complete":
        # A shell asks at each Tab, so it is spared the gate's imports.
        from carl.cli.completing.shell import answer

        sys.exit(answer(sys.argv[2]))
    # A Ctrl-C waits until what reports it has been imported.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    from carl.cli import oneshot, terminal
    from carl.cli.dispatching import dispatch
    from carl.cli.router import split_global_flags

    terminal.replace_closed_streams()
    words, flags = split_global_flags(sys.argv[1:])
    as_json, debug = "--json" in flags, "--debug" in flags
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        code = dispatch(words, as_json, debug)
    except (Exception, KeyboardInterrupt) as cause:  # noqa: BLE001 - the one place that reports
        code = oneshot.report(cause, as_json=as_json, debug=debug)
    sys.exit(code)
