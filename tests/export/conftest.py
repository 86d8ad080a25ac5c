from local_hub import hub  # noqa: F401 (a fixture)
