"""Device threads, and what they use to meet."""
