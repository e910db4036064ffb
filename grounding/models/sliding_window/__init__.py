"""The sliding window models, MML, MAC and TALL."""
