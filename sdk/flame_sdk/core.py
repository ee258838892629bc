"""The object store's names, where Flame's SDK has them."""

from flame_runner.objects import ObjectRef, get_object, patch_object, put_object, update_object

__all__ = ["ObjectRef", "get_object", "patch_object", "put_object", "update_object"]
