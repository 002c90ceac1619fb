"""What the user's source code says."""
