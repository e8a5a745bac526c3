"""Selling credits over x402."""
