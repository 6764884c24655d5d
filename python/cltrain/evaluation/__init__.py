"""What a run measures: accuracy, its calibration, and the analysis of forgetting."""
