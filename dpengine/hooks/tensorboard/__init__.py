"""The `TensorBoard` hook, and the event files that it writes."""
