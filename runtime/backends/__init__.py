"""The engines that run operators, behind one interface."""
