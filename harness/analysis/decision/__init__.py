"""Which system to ship."""
