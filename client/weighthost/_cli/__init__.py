"""The `weightctl` command.

`main` has the verbs, most of which call a method of `Client` and hand the result to `display`.
`doctor` and `fleet` have modules of their own. What is slow to import is imported by the verb that
needs it, and only `doctor` imports torch.
"""
