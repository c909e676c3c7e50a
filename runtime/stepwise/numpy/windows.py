"""Sliding-window geometry along one axis. `padding` is "SAME" or "VALID"; all sizes are in elements."""


def window_span(window: int, dilation: int) -> int:
    """Return the distance that a window covers, from its first tap to its last."""
    return (window - 1) * dilation + 1


def output_size(padding: str, size: int, window: int, stride: int, dilation: int = 1) -> int:
    """Return how many positions the window takes."""
    starts = size if padding == "SAME" else size - window_span(window, dilation) + 1
    return max(0, -(-starts // stride))


def padding_amounts(padding: str, size: int, window: int, stride: int, dilation: int) -> tuple[int, int]:
    """Return the padding before and after the input. If the total is odd, the extra goes after."""
    positions = output_size(padding, size, window, stride, dilation)
    total = max(0, (positions - 1) * stride + window_span(window, dilation) - size)
    return total // 2, total - total // 2
