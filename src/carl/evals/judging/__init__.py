"""Models as judges, and the review of rows that they and a sentinel disagree on."""
