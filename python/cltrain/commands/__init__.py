"""The commands of `clkernels`, one file each."""
