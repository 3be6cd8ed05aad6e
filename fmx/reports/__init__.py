"""Results as files: HTML pages, CSV and pictures."""
