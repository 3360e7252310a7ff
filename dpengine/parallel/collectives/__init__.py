"""Collectives: calls in the middle of a pass, in which every replica's value reaches the others."""
