"""`carl infer`, `export` and `push`."""

from carl.ship.answering import infer
from carl.ship.exporting import export
from carl.ship.pushing import push

__all__ = ["export", "infer", "push"]
