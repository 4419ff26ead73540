"""Makes up the weights that are absent, since a plan needs only their shapes. Nothing here imports torch."""

from lightning_memviz.plan.worker.weights import from_config, hub, left_out


def make_up_what_is_absent() -> None:
    hub.fetch_only_headers()
    from_config.make_up_checkpoints()
    left_out.keep_first_weights()
