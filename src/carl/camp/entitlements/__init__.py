"""What a camp lets the member use: a signed token, the keys that check it, and its cache."""
