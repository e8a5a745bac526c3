"""What Tab offers, in a shell and in the REPL."""
