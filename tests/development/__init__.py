"""What `melee dev` adds: reloading, error pages, the inspector and the moving clock."""
