"""The findings about memory that is held or growing, which only the live run can make.

`detector` chooses when to scan. `holders` adds up the bytes under each attribute, and `hidden` those that no attribute
leads to. `scans` keeps the series, and each other file judges it for one finding.
"""
