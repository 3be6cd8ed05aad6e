"""`fmx serve`: /predict, the Open Inference Protocol, and a page to try the model on."""
