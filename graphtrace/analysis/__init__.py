"""From the columns of a snapshot to findings. Needs neither torch nor the extension."""
