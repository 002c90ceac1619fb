"""How a program's memory grows with one number, and the largest that fits."""
