"""Formulas: their primitives, symbols, derivatives and kernel programs. This room knows no op and no tensor."""
