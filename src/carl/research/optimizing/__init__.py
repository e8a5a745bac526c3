"""Making a config faster: one change at a time, each kept only if it is shown to do no harm."""
