"""What users test their own apps with: the sandbox, its clocks and seeds, and the fixtures."""
