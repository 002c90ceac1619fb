"""pytest, IPython and Prometheus."""
