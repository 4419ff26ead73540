"""This package writes captures to disk, and reads them back."""
