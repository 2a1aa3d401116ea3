pytest_plugins = ["melee"]
