"""From users' files to records, whatever program saved them. It knows nothing of tasks."""
