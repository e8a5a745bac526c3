"""Each module here has a `router`, and may have a `lifespan(camp)` for background work."""
