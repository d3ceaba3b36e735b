"""Quantities as people read them."""


def clock(seconds: float) -> str:
    """`01:12`, or `2:01:12` from an hour on."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute:02}:{second:02}"


def byte_size(count: float) -> str:
    """In powers of 1,000, to three digits or so."""
    units = ["B", "kB", "MB", "GB", "TB"]
    while count >= 999.5 and len(units) > 1:
        count /= 1000
        del units[0]
    return f"{count:.{1 if count < 99.95 and units[0] != 'B' else 0}f} {units[0]}"


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"
