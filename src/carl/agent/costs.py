"""A session's charges, added up."""

from carl.llm.costs import stored, summary, total

__all__ = ["stored", "summary", "total"]
