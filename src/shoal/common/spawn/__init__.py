"""Starting training processes, by forking from a warm interpreter where that is safe."""
