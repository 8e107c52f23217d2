from weighthost._segments.spans import Span as Span
