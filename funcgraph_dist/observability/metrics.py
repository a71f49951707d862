"""The fleet's metrics, for a program that has a Prometheus registry of its own."""

from funcgraph_dist.operations.metrics import FleetCollector

__all__ = ["FleetCollector"]
