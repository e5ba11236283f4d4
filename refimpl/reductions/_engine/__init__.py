"""Runs an order's tree: on arrays, on symbols and on error bounds, with all tuning."""
