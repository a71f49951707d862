"""How a value is stored: a small one where it is used, and a large one in its thread, in pieces, under a reference."""
