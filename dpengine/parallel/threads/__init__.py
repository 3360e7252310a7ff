"""The replicas' threads, and when each of them may run."""
