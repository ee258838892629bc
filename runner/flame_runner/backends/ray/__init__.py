"""The Ray back end. Only this package imports Ray."""
