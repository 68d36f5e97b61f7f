"""What a call changed: recording it, keeping it, finding it, and who may see it."""
