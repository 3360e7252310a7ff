"""The public functions replicate, scatter, parallel_apply and gather, and `DataParallel`."""
