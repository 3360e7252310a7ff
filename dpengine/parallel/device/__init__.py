"""Devices, and moving tensors between them."""
