"""Words that agree with their number."""


def counted(count: float, one: str, several: str | None = None) -> str:
    """As in "1 row" and "1,024 rows". Give `several` where adding an s will not do."""
    return f"{count:,.0f} {one if round(count) == 1 else several or one + 's'}"
