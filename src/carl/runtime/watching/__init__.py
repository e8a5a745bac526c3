"""Spans, metrics and presence, all made from steps."""
