"""Objects inside other programs, and shared between processes."""
