"""CARL against TRL. `make bench` runs `python -m benchmarks`."""
