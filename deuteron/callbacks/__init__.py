"""Callbacks: code that runs at set points of a run. `callback` has their base class."""
