"""One pass over some batches that hands each sample's gradients to an estimator."""
