"""This package holds plain data: events, the block table, a capture, a failure, findings, the tree and units."""
