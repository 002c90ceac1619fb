"""Why a job ran out of memory, and what to change."""
