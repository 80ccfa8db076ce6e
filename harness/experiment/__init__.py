"""An experiment, from its file to its saved result."""
