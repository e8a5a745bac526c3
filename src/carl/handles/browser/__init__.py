"""Web pages behind handles. Each has a Chromium of its own, held by a process in `host/`."""
