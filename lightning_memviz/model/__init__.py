"""Plain data: events, the block table, a run, the tree and units."""
