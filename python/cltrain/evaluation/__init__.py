"""What a run measures: accuracy, neural collapse, feature shift and the analysis of forgetting."""
