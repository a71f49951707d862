"""A run's record in Redis: its calls, its events, and the index of all runs."""
