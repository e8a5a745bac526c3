"""The process that stands between CARL and a child, and outlives both if it must.

It runs with the standard library alone, so these modules import nothing from outside this folder.
"""
