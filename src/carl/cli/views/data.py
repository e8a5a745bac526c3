"""`carl data check` and `convert`."""

from carl.cli.views.parts import View

VIEWS: dict[str, View] = {}
