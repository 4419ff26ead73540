"""The tensor scan lists the live tensors and names them, without running any code of the user."""
