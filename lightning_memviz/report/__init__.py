"""This package makes text, CSV files and pages from a job alone."""
