"""Online experiments: A/B tests, interleaving, exploration and off-policy estimates."""
