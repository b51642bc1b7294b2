"""Users' arrays and recordings, validated."""
