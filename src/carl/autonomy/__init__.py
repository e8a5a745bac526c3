"""Sticky notes, and what works them unattended."""
