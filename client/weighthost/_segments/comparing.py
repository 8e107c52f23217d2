from weighthost._segments.spans import equal

__all__ = ["equal"]
