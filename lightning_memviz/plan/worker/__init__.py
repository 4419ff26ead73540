"""The process that runs the user's script on the stand-in."""
