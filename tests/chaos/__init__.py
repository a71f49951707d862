"""Mixed workflows on real processes under random faults, and a check of the promises afterwards."""
