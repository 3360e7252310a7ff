"""Running one model on several devices from one process. Knows nothing of training."""
