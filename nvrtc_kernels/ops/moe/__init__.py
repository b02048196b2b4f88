"""A mixture of quantised experts: routing, two grouped GEMMs and the weighted sum."""
