"""The chat loop under narrower identities, working unattended for a note."""
