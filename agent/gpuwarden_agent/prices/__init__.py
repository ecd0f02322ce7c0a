"""What nodes and GPUs cost."""
