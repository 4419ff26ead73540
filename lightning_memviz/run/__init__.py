"""The live run: one recorder that both front ends drive, and the parts that it is made of."""
