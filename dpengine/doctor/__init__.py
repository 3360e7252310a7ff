"""Tests and timings of the machine at hand, for `dpengine doctor`."""
