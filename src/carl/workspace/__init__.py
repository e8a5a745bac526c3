"""Setting up: the first run, projects, settings, trust and the health of the install."""
