"""The 2D temporal map models, DPTMO and MMN."""
