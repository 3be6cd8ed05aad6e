"""`fmx optimize`: finding the fastest model within an accuracy budget."""
