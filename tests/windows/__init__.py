"""What differs on Windows. `.ci/windows` runs these under Wine, without the rest of tests/."""
