PROMPTS = [[5, 9, 33, 7, 61, 12, 40, 3, 18, 27, 50], [8, 44, 21], list(range(3, 60, 3))]
NEW_TOKENS = 8
