"""The command line: routing, binding operations to Typer, and showing what they say."""
