"""The `oom` finding.

`observer` takes the state of the live run at the failure, `error` reads the exception and the stack, and
`post_mortem` writes the text. Only the last works without torch.
"""
