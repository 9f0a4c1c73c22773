"""What users hold: specs, `Kernel` and `AutoKernel`."""
