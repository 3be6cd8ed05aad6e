"""A transformer's blocks: read from any graph that has them, and written back in a leaner form."""
