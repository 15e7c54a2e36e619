def sadt_step(*a, **k):
    pass


def summary(*a, **k):
    pass
