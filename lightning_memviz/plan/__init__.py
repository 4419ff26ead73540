"""A plan: the callback in the user's own script, on an emulated GPU. Only `lightning-memviz plan` imports this."""
