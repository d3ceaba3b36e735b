from support.engine import engine  # noqa: F401
