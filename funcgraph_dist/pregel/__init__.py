"""The engine: it takes a graph of nodes and channels from one checkpoint to the next, a superstep at a time."""
