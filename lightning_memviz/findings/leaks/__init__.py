"""The `leak` and `host_growth` findings, which only the live run can make.

`detector` chooses when to scan, `holders` adds up the bytes under each attribute, `clearing` tells whether an
attribute looks as if it gets emptied, and `growth` judges the series of scans.
"""
