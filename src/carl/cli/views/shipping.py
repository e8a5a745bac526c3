"""`carl export` and `push`."""

from carl.cli.views.parts import View

VIEWS: dict[str, View] = {}
