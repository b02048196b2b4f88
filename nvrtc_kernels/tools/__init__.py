"""The logic of the verbs bench, demo and doctor, and of doctor --validate."""
