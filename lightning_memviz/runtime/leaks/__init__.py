"""This package watches for memory that is held or growing. It has two schedules, and the watcher that follows them."""
