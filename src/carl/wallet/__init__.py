"""Keys, caps and x402 payments."""
