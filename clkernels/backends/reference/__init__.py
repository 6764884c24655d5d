"""Plain torch: the specification of every op, and its fallback."""
