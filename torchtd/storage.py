import contextlib
@contextlib.contextmanager
def claimed(out):
    yield None
