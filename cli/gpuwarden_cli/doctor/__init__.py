"""The checks of `gpuwarden doctor`. None of them sends or changes anything."""
