"""The live run: the recorder that the front ends drive, and its parts."""
