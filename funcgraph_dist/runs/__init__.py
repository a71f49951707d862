"""A run's life: planning a leg, opening and ending it, and following the run through its streams and its state."""
