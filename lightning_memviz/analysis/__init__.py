"""This package holds pure functions of what was recorded. Nothing here imports torch."""
