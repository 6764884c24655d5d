"""The implementations behind the ops. They trust their input: `clkernels.ops` checks it."""
