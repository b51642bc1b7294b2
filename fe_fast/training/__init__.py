"""`train`, and its two methods."""
