"""The main job in small: a ModelOpt checkpoint's layers through nk.linear, then again from the cache."""
