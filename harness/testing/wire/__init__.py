"""The providers' wire formats, for the mock server: it parses requests and encodes responses."""
