"""From the summed gradient to new weights."""
