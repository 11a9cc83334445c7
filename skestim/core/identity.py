"""The former name of `describe`."""

from skestim.objects.sameness import describe as described

__all__ = ["described"]
