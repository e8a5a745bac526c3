"""The client of a team camp. Nothing local needs one."""
