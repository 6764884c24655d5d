"""The data of a run that goes on: its stages, new data sets, and corrections to old ones."""
