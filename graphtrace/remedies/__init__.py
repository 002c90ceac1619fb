"""Changes that trade something for memory, each with the peak after it."""
