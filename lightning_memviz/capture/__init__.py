"""Everything that touches torch: the event sources, the call tracer, the tensor scan and the counters."""
