"""Small modules that know nothing of models.

Each stands alone, and any folder may use it. None imports torch or another large library until it
is used, since `import weighthost` and the daemon both depend on this folder.
"""
