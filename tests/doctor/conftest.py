from tests.standins.sites import site

__all__ = ["site"]
