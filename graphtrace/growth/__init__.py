"""Whether growth is a leak: the evidence, the judge, and the ignore rules."""
