"""The process that takes notes off the queue, one at a time."""
