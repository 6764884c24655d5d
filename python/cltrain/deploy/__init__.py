"""Using a finished run: loading it, predicting with it, and exporting it."""
