"""Pictures, preprocessing, labels and data sets."""
