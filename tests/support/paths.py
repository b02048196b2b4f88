from pathlib import Path

ROOT = Path(__file__).parents[2]
GOLDEN, STORED = ROOT / "tests" / "golden", ROOT / "tests" / "stored"
