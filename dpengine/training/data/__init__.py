"""Reading the loader, and dividing its batches among the replicas."""
