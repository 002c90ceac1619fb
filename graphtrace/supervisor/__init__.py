"""The process beside a job that analyses its captures. It never imports torch."""
