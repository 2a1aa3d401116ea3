"""Work that no caller waits for: timers, messages, operations and the log, and what happens when they fail."""
