"""From a winner to the prompt in use: approval, the canary, and rolling back."""
