"""This package holds the recorder that the front ends drive, and the schedules that say what is measured when."""
