"""The command, config and error-code references, from the source. `make docs` writes them."""
