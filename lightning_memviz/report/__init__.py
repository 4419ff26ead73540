"""Text, CSV files and pages, made from a job alone."""
