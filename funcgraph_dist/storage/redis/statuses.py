"""The groups of statuses that both Python and the Lua library tell apart."""

# A call with one of these statuses has no outcome yet.
OPEN = frozenset({"queued", "delayed", "joined", "running"})
# A run with one of these statuses has a leg under way, and keeps its thread busy.
ACTIVE = frozenset({"running", "sleeping"})
# An abandoned run's leg has not ended either, since its coordinator may only have been frozen.
UNENDED = ACTIVE | {"abandoned"}
