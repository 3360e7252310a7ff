"""Copying a model for each device, and keeping the copies up to date."""
