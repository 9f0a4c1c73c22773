"""Row kernels, which are maps with a `signature`."""
