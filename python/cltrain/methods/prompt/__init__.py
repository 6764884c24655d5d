"""Parts that the prompt methods are built from."""
