"""Weight formats: quantise, pack and dequantise, in plain torch."""
