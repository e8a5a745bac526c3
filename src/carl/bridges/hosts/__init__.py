"""Other agents' hosts: our gate around their tools, or our operations among their tools."""
