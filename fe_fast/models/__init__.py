"""Models of dynamics that work in the units of the data."""
