"""Making a file's confidences honest, and teaching it what it does not know."""
