"""One refresh in the background. `carl entitlements show` says why, if it failed."""

import signal
import sys

from carl.camp import session as sessions
from carl.camp.entitlements.refreshing import refresh
from carl.camp.entitlements.source import BETWEEN_REFRESHES
from carl_core.errors import CarlError

if __name__ == "__main__":
    # It is gone before the next one may start, whatever the camp does.
    signal.alarm(BETWEEN_REFRESHES)
    try:
        refresh(sessions.require())
    except CarlError as error:
        sys.exit(error.exit_code)
