"""Which query may see which document."""
