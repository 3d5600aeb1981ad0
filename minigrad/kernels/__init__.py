"""The kernel language and its targets. Private to minigrad; formulas reach it through `minigrad.ops`."""
