"""OpenAI's API, over HTTP or from a batch file. It needs the `[serve]` extra.

A request's body is checked as a `Record`, which picks its model from the `Catalog` and prepares a `Job`.
"""
