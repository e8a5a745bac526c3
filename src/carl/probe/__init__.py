"""`carl probe`: tasks whose easy way is forbidden, tried by a scripted agent."""
