"""Buying a camp's credits from the wallet."""
