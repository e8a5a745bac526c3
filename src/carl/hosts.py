"""CARL in another agent's host. See docs/hosts.md."""

from carl.bridges.hosts.installing import Installed, install

__all__ = ["Installed", "install"]
