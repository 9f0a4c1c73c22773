"""The backend interface, and the host logic that backends share."""
