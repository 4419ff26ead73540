"""This part measures a live process, with the event sources, the call tracer, the tensor scan and the counters."""
