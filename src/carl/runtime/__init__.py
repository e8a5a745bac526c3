"""What every feature stands on: operations, the gate, settings and the run registry."""
