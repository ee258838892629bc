from wheelhouse import wheels

__all__ = ["wheels"]
