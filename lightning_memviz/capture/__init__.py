"""Everything that touches torch: allocator events, the census, layer marks and counters."""
