"""Objects: their handles, steps, storage, migrations and read model."""
