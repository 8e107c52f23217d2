from weighthost._segments.layout import lay_out

__all__ = ["lay_out"]
