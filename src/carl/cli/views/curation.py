"""`carl data curate`."""

from carl.cli.views.parts import View

VIEWS: dict[str, View] = {}
