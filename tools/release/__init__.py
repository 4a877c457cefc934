"""Building, checking and versioning the packages."""
