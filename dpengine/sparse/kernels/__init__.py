"""The arithmetic of the sparse layers."""
