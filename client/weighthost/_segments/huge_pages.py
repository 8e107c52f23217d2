from weighthost._segments.memfd import HUGE_BYTES, HugeMemfd, Mapping

__all__ = ["HUGE_BYTES", "HugeMemfd", "Mapping"]
