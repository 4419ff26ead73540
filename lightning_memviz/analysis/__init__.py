"""Pure functions of what was recorded. Nothing here imports torch."""
