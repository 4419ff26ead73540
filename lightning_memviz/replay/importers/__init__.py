"""Importers turn the files of other tools into captures, through the same replay as a live batch."""
