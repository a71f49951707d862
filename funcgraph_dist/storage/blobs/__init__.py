"""How a value is stored: a small one where it is used, and a large one once in its thread, under a reference."""
