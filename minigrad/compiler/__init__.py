"""`compile`: `capture/` decides whether a call can be replayed, and `plan/` records and replays it."""
