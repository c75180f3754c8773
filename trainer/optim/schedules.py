"""The learning rate, as a factor that is a function of the step."""

from collections.abc import Callable

Schedule = Callable[[int], float]
