"""Starting a sandbox: `resolve` its options, `plan`, `prepare` its folder, `launch` its supervisor.

`run.start` is the way in. It calls each step in turn, and no step calls an earlier one.
`handover` gives a sandbox that was started ahead of its use a name and settings.
"""
