"""The process that holds one page: its Chromium, its way to the network, and its secrets."""
