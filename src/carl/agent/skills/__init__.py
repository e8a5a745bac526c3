"""Instructions that an agent loads on demand, in the Agent Skills format."""
