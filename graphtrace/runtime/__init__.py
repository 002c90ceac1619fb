"""All that runs in the job: the only caller of the extension, and its build."""
