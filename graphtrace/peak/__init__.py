"""What one step's peak was made of, from a log of its events."""
