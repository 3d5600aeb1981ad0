"""Formulas: their primitives, symbols, derivatives and kernel programs. This package knows no op and no tensor."""
