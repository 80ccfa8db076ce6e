"""Providers' batch APIs: their wire formats, and the life cycle of one job."""
