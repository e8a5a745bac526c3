"""`carl infer`, `export` and `push`."""

from carl.ship.answering import infer

__all__ = ["infer"]
