from weighthost._segments.spans import Mapped

Memory = Mapped
