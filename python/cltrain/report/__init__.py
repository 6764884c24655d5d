"""`clkernels report`: from folders of results to one page, with its figures and tables."""
