"""All tensor code. What goes in and comes out is the plain data of `types`."""
