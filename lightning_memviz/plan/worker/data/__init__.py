"""This package finds the largest batches of the script's DataLoaders, and serves them in the planned steps."""
