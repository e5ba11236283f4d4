"""`parity record`, and what it shares with the other commands."""
