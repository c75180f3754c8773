"""A small table with every kind of column, and ways to save and to load it."""

import csv
import datetime
import random
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from anyrank.data.load import load_data
from anyrank.trainer.config.checks import check_config
from tests.support import config_of

QUICK = ["data=table", "trainer.plot=false", "trainer.device=cpu", "trainer.max_epochs=2"]
QUICK += ["model=mlp"]


def trial(count=120, seed=0):
    """The outcome follows from the age and the country, and so does the cost."""
    draws, rows = random.Random(seed), []
    for number in range(count):
        age, country = draws.randint(20, 80), draws.choice(["NA", "DE", "FR"])
        risk = age + 20 * (country == "NA")
        rows.append(
            {
                "age": "" if number % 17 == 3 else age,
                "income": round(draws.uniform(500, 9000), 2),
                "country": country,
                "city": draws.choice(["São Paulo", "Köln", "New York, NY", ""]),
                "enrolled": datetime.date(2020, 1, 1) + datetime.timedelta(draws.randrange(1200)),
                "outcome": "better" if risk < 55 else "worse",
                "cost": round(50_000 + 100 * risk + draws.gauss(0, 50), 2),
            }
        )
    return rows


def save(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **{"lineterminator": "\n", **dialect})
        writer.writeheader()
        writer.writerows(rows)
    return path


def changed(rows, column, change):
    """`change` gets the row's number and the row."""
    return [row | {column: change(number, row)} for number, row in enumerate(rows)]


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def layout(encoding=None, delimiter=None, skip_rows=None):
    """The keys of `data` that the reader of rows looks at."""
    return SimpleNamespace(encoding=encoding, delimiter=delimiter, skip_rows=skip_rows)


@cache
def _settings(*overrides):
    return check_config(config_of("data=table", "model=mlp", "data.target=outcome", *overrides))


def load(path, *overrides, **context):
    settings = _settings(*overrides)
    return load_data(replace(settings, data=replace(settings.data, path=str(path))), **context)
