"""Reading a checkpoint's files: its configs, which format each layer has, and its tensors."""
