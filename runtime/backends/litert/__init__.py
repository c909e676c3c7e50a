"""LiteRT, with and without its XNNPACK delegate."""
