"""Pure functions that compute a run's summary from its records."""
