"""One file an op family: checks, schema, fake kernel, autograd and the choice of backend."""
