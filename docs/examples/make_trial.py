"""Writes trial.csv and new.csv, two made-up tables for the tutorial in docs/tables.md."""

import csv
import datetime
import random

draws = random.Random(0)
for name, patients in (("trial.csv", range(3000)), ("new.csv", range(3000, 4000))):
    with open(name, "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["patient", "enrolled", "age", "dose", "site", "outcome"])
        for patient in patients:
            day = datetime.date(2022, 1, 1) + datetime.timedelta(draws.randrange(900))
            age, dose = draws.randint(20, 80), round(draws.uniform(0, 10), 1)
            site = draws.choice(["north", "south", "west"])
            risk = age / 10 - dose + {"north": -2, "south": 0, "west": 2}[site]
            outcome = "relapse" if risk + draws.gauss(0, 2) > 7 else "well"
            known_age = age if draws.random() > 0.05 else ""
            table.writerow([f"P{patient}", day, known_age, dose, site, outcome])
