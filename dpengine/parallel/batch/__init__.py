"""Walking, moving, splitting and joining nested batches."""
