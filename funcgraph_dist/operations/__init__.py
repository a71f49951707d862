"""What the command and the dashboard share: read-only views of runs and the fleet, and actions on runs."""
