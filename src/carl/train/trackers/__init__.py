"""`training.log_to`: a process for each tracker copies the run's history to it as it grows.

So a tracker that crashes, hangs, prints or draws random numbers can't touch the training.
"""
