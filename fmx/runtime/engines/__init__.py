"""The libraries that run a model file, behind one interface."""
