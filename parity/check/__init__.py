"""`parity check`: replays traces, and gives each its verdict."""
