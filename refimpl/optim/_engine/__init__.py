"""Makes a rule an Optax transform: leaves, hyperparameters, shards, and all tuning."""
