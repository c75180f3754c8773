"""Imported by a run, whose language task then takes its loss a few tokens at a time."""

from anyrank.trainer.tasks import language

language._LOGITS_ON_CPU, language._FEWEST_ROWS = 1, 5
