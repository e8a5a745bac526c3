"""From carl.yaml to a trained, evaluated run."""
