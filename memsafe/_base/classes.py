"""Where a class comes from."""


def module_of(kind: type) -> str:
    """Empty where it has none to give: on the class of a Cython function, `__module__` is its instances' slot."""
    name: object = kind.__module__
    return name if isinstance(name, str) else ""
