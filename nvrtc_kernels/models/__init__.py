"""A model's architecture -> its layers, with the shapes in which an engine runs them."""
