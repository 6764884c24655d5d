"""Reading data sets from users' files, from the published benchmarks, and from Python."""
