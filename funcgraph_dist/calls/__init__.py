"""The caller's side of a call: running a user's function, and recording, sending and replaying what it calls."""
