"""`clkernels check --method`: small runs that show an author what is wrong with a method."""
