"""Graph rewrites that keep the outputs. Each module's `rewrite` tries one node: see `runner`."""
