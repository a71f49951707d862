"""Tasks and entrypoints that workers must be able to import: one module for each area. Workers load them all."""
